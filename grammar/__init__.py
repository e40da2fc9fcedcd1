"""The formula grammar, installed as the package `formreg_grammar`."""
