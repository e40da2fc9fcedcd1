# Writes categorical.json: ordinal's clm and nnet's multinom at convergence, on public data.
# Run it from the project's root. The data are MASS's (Venables and Ripley) and carData's (Fox,
# Weisberg and Price).
suppressMessages(for (package in c("jsonlite", "ordinal", "nnet", "car", "emmeans", "marginaleffects")) {
  library(package, character.only = TRUE)
})
invisible(Sys.setlocale("LC_COLLATE", "C"))

load_data <- function(name, levels) {
  parts <- strsplit(name, "/")[[1]]
  data <- getExportedValue(parts[1], parts[2])
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  data[[names(levels)]] <- factor(data[[names(levels)]], levels[[1]], ordered = TRUE)
  data
}

describe_case <- function(name, formula, levels, weights, variables, values, ...) {
  c(
    list(data = name, formula = formula, levels = I(levels[[1]]), weights = weights, variables = variables, ...),
    lapply(values, function(x) I(as.numeric(x)))
  )
}

fit_ordinal <- function(name, formula, levels, weights, variables, link) {
  data <- load_data(name, levels)
  data$frequency <- if (is.na(weights)) 1 else data[[weights]]
  model <- do.call(clm, list(
    as.formula(formula), data = data, weights = quote(frequency), link = link, gradTol = 1e-9, relTol = 1e-12
  ))
  is_slope <- seq_along(coef(model)) > length(model$alpha)
  se <- sqrt(diag(vcov(model)))
  dropped <- drop1(model, test = "Chisq")[-1, ]
  nominal <- nominal_test(model)[-1, ]
  means <- summary(emmeans(model, variables[1]))
  predictions <- predict(model, head(data[names(data) != names(levels)], 4), se.fit = TRUE)
  describe_case(name, formula, levels, weights, variables, link = link, list(
    coef = model$beta, se = se[is_slope], thresholds = model$alpha, threshold_se = se[!is_slope],
    loglik = logLik(model), aic = AIC(model), bic = BIC(model), df_resid = model$df.residual,
    confint = confint(model, nsteps = 30, max.steps = 200, step.warn = 0),
    probabilities = predictions$fit, probability_se = predictions$se.fit,
    drop1_statistic = dropped$LRT, nominal_df = nominal$Df, nominal_statistic = nominal$LRT,
    means = means$emmean, mean_se = means$SE
  ))
}

fit_multinomial <- function(name, formula, levels, weights, variables) {
  data <- load_data(name, levels)
  data$frequency <- if (is.na(weights)) 1 else data[[weights]]
  fit_model <- function() do.call(multinom, list(
    as.formula(formula), data = data, weights = quote(frequency), reltol = 1e-16, abstol = 0, maxit = 5000,
    Hess = TRUE, trace = FALSE
  ))
  model <- fit_model()
  default_options <- options(contrasts = c("contr.sum", "contr.poly"))
  type3_table <- Anova(fit_model(), type = 3)
  options(default_options)
  means <- summary(emmeans(model, c(variables[1], names(levels))))
  slopes <- avg_slopes(model, variables = variables[2], newdata = data)
  describe_case(name, formula, levels, weights, variables, list(
    coef = t(coef(model)), se = sqrt(diag(vcov(model))), loglik = logLik(model), aic = AIC(model),
    bic = AIC(model, k = log(sum(data$frequency))), probabilities = predict(model, head(data, 4), type = "probs"),
    type2_statistic = Anova(model, type = 2)$`LR Chisq`,
    type3_statistic = type3_table$`LR Chisq`,
    means = means$prob, mean_se = means$SE, effects = slopes$estimate, effect_se = slopes$std.error
  ))
}

satisfaction <- list(Sat = c("Low", "Medium", "High"))
poverty <- list(poverty = c("Too Little", "About Right", "Too Much"))
participation <- list(partic = c("not.work", "fulltime", "parttime"))
ordinal <- list()
for (link in c("logit", "probit", "cloglog")) ordinal <- c(ordinal, list(
  fit_ordinal("MASS/housing", "Sat ~ Infl + Cont + Type", satisfaction, "Freq", c("Infl", "Cont"), link),
  fit_ordinal("carData/WVS", "poverty ~ country + gender + log(age)", poverty, NA, c("country", "age"), link)
))
multinomial <- list(
  fit_multinomial("MASS/housing", "Sat ~ Infl * Cont + Type", satisfaction, "Freq", c("Infl", "Cont")),
  fit_multinomial("carData/Womenlf", "partic ~ hincome * children", participation, NA, c("children", "hincome"))
)
format_cases <- function(cases) paste(sapply(cases, toJSON, auto_unbox = TRUE, digits = I(12)), collapse = ",\n")
writeLines(
  c('{"ordinal": [', format_cases(ordinal), '], "multinomial": [', format_cases(multinomial), "]}"),
  "tests/r/categorical.json"
)
