import formreg as fr

m1 = fr.lm("price ~ area + age", "docs/homes.csv")  # or any DataFrame
m2 = fr.lm("price ~ area * district + age + floor", "docs/homes.csv")
print(m1.summary(), fr.anova(m1, m2), m2.step().path, sep="\n\n")
