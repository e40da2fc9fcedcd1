"""The file format of saved models: schema, migrations and checksum. It imports no model class."""
