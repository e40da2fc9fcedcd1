# Writes mixed_inference.json: tests and marginal means of mixed models, from lmerTest, pbkrtest,
# car and emmeans. Run it from the project's root. The data are MASS's (Venables and Ripley), nlme's
# (Pinheiro and Bates) and lme4's. Rows are deleted so that no design is balanced.
suppressMessages(for (package in c("jsonlite", "lmerTest", "emmeans", "car")) {
  library(package, character.only = TRUE)
})
invisible(Sys.setlocale("LC_COLLATE", "C"))
optimizer_options <- list(rhoend = 1e-12, maxfun = 1e5)
linear_control <- lmerControl("bobyqa", optCtrl = optimizer_options)
generalised_control <- glmerControl("bobyqa", optCtrl = optimizer_options, tolPwrss = 1e-13)

# Load "package/dataset" without every seventh row, with levels sorted as after reading a CSV file.
load_dataset <- function(name) {
  parts <- strsplit(name, "/")[[1]]
  table <- as.data.frame(getExportedValue(parts[1], parts[2]))
  table <- as.data.frame(lapply(table, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  table[seq_len(nrow(table)) %% 7 != 0, ]
}
flatten_values <- function(values) lapply(values, function(x) I(as.numeric(unlist(x))))

record_linear_case <- function(name, formula, reduced_formula, factor_name, method) {
  d <- load_dataset(name)
  fit_model <- function(text, ...) do.call(lmer, list(as.formula(text), d, control = linear_control, ...))
  model <- fit_model(formula)
  ddf <- c(satterthwaite = "Satterthwaite", kenward_roger = "Kenward-Roger")[[method]]
  test_terms <- function(type) anova(model, type = type, ddf = ddf)[, c(3, 4, 5, 6)]
  # lmerTest's type 2 tests a factor at 0 of a covariate that it interacts with. formreg omits the
  # interaction, as car does, which for this last main effect is the test of type 1.
  type2 <- test_terms(2)
  if (name == "nlme/Orthodont") type2["Sex", ] <- test_terms(1)["Sex", ]
  means <- emmeans(model, factor_name, lmer.df = tolower(ddf))
  full_model <- fit_model(formula, REML = FALSE)
  list(
    data = name, formula = formula, reduced_formula = reduced_formula, factor = factor_name, df = method,
    values = flatten_values(list(
      coefficients = coef(summary(model, ddf = ddf))[, 1:3],
      type1 = test_terms(1), type2 = type2, type3 = test_terms(3),
      means = summary(means)[, c("emmean", "SE", "df", "lower.CL")],
      pairwise = summary(pairs(means), infer = TRUE)[, c("df", "p.value", "lower.CL")],
      nested = anova(fit_model(reduced_formula, REML = FALSE), full_model)[2, c("npar", "BIC", "Chisq", "Df")],
      drop1 = drop1(as(full_model, "lmerMod"), test = "Chisq")[-1, c("AIC", "LRT")],
      random = lapply(ranova(model)[-1, c("Df", "LRT")], sort)
    ))
  )
}

record_generalised_case <- function(name, formula, reduced_formula, factor_name, family) {
  d <- load_dataset(name)
  fit_model <- function(text) do.call(glmer, list(as.formula(text), d, family, control = generalised_control))
  model <- fit_model(formula)
  list(
    data = name, formula = formula, reduced_formula = reduced_formula, factor = factor_name, family = family,
    values = flatten_values(list(
      type2 = Anova(model)[, c("Df", "Chisq")],
      means = summary(emmeans(model, factor_name, type = "response"))[, c(2, 3, 5)],
      nested = anova(fit_model(reduced_formula), model)[2, c("npar", "BIC", "Chisq", "Df")],
      drop1 = drop1(model, test = "Chisq")[-1, c("AIC", "LRT")]
    ))
  )
}

linear_cases <- list()
for (method in c("satterthwaite", "kenward_roger")) linear_cases <- c(linear_cases, list(
  record_linear_case("MASS/oats", "Y ~ N * V + (1 | B/V)", "Y ~ N + (1 | B)", "V", method),
  record_linear_case(
    "nlme/Orthodont", "distance ~ age * Sex + (age | Subject)", "distance ~ age + (1 | Subject)", "Sex", method
  ),
  record_linear_case(
    "nlme/Machines", "score ~ Machine + (Machine | Worker)", "score ~ Machine + (1 | Worker)", "Machine", method
  )
))
generalised_cases <- list(
  record_generalised_case(
    "MASS/quine", "Days ~ Eth * Sex + (1 | Age)", "Days ~ Eth + (1 | Age)", "Sex", "poisson"
  ),
  record_generalised_case(
    "MASS/bacteria", "y ~ trt * week + (1 | ID)", "y ~ week + (1 | ID)", "trt", "binomial"
  )
)

record_profile_case <- function(name, formula) {
  d <- load_dataset(name)
  limits <- suppressMessages(confint(lme4::lmer(as.formula(formula), d), oldNames = FALSE))
  limits <- limits[!startsWith(rownames(limits), "cor"), ]
  list(data = name, formula = formula, values = flatten_values(list(limits = limits[order(limits[, 2]), ])))
}
# lme4's limits are inexact near a singular fit, so the tests check those by their definition.
profile_cases <- list(
  record_profile_case("lme4/sleepstudy", "Reaction ~ Days + (1 | Subject)"),
  record_profile_case("lme4/Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
  record_profile_case("lme4/Pastes", "strength ~ 1 + (1 | batch/cask)")
)
write_json(
  list(linear = linear_cases, generalised = generalised_cases, profile = profile_cases), "tests/r/mixed_inference.json",
  digits = 10, auto_unbox = TRUE, pretty = TRUE
)
