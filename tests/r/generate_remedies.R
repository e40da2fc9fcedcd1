# Writes remedies.json: nlme's gls and quantreg's rq on public data. Run it from the project's root.
# The data are R's own, nlme's (Pinheiro and Bates) and carData's (Fox, Weisberg and Price).
suppressMessages(for (package in c("jsonlite", "nlme", "quantreg")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))

load_data <- function(name, is_weighted) {
  parts <- strsplit(name, "/")[[1]]
  data <- getExportedValue(parts[1], parts[2])
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  data$row_weights <- if (is_weighted) 1 + seq_len(nrow(data)) %% 3 else 1
  data$row_variances <- 1 / data$row_weights
  data
}

create_case <- function(name, formula, is_weighted, options, values) {
  c(
    list(data = name, formula = formula, is_weighted = is_weighted, options = options),
    lapply(values, function(x) I(as.numeric(x)))
  )
}

# `options` are formreg's arguments for the structure that `correlation` defines.
fit_gls <- function(name, formula, options, correlation = NULL, is_weighted = FALSE) {
  data <- load_data(name, is_weighted)
  variance <- if (!is.null(options$variance_by)) varIdent(form = as.formula(paste("~ 1 |", options$variance_by)))
  if (is_weighted) variance <- varComb(variance, varFixed(~row_variances))
  model <- gls(
    as.formula(formula), data, correlation, variance, method = if (isFALSE(options$reml)) "ML" else "REML",
    control = glsControl(msMaxIter = 500, apVar = FALSE)
  )
  rho <- if (is.null(correlation)) 0 else coef(model$modelStruct$corStruct, unconstrained = FALSE)
  create_case(name, formula, is_weighted, options, list(
    coef = coef(model), se = sqrt(diag(vcov(model))), sigma = model$sigma, rho = rho, loglik = logLik(model),
    aic = AIC(model), bic = BIC(model), anova_statistic = anova(model)$`F-value`[-1]
  ))
}

fit_rq <- function(name, formula, quantile, is_weighted = FALSE) {
  data <- load_data(name, is_weighted)
  model <- rq(as.formula(formula), quantile, data, weights = row_weights)
  smaller <- rq(update(formula(model), paste(". ~ . -", tail(labels(terms(model)), 1))), quantile, data, weights = row_weights)
  residuals <- residuals(model)
  create_case(name, formula, is_weighted, list(quantile = quantile), list(
    coef = coef(model), se = coef(summary(model, se = "nid"))[, 2], aic = AIC(model),
    objective = sum(data$row_weights * residuals * (quantile - (residuals < 0))),
    last_term_statistic = anova(smaller, model, se = "nid")$table$Tn
  ))
}

gls_cases <- list(
  fit_gls("datasets/longley", "Employed ~ GNP + Population", list(correlation = "ar1", time = "Year"), corAR1(form = ~Year)),
  fit_gls("datasets/faithful", "waiting ~ eruptions", list(correlation = "ar1", reml = FALSE), corAR1()),
  fit_gls("datasets/warpbreaks", "breaks ~ wool * tension", list(variance_by = "tension")),
  fit_gls("datasets/warpbreaks", "breaks ~ wool + tension", list(variance_by = "wool", reml = FALSE), NULL, TRUE),
  fit_gls("nlme/Ovary", "follicles ~ sin(2 * pi * Time) + cos(2 * pi * Time)", list(correlation = "ar1", group = "Mare"), corAR1(form = ~ 1 | Mare)),
  fit_gls("nlme/Ovary", "follicles ~ Time", list(correlation = "ar1", group = "Mare", time = "Time"), corCAR1(form = ~ Time | Mare)),
  fit_gls(
    "nlme/BodyWeight", "weight ~ Time * factor(Diet)", list(correlation = "ar1", group = "Rat", time = "Time", variance_by = "Diet"),
    corARMA(0.9, form = ~ Time | Rat, p = 1)
  ),
  fit_gls("nlme/Orthodont", "distance ~ age * Sex", list(correlation = "exchangeable", group = "Subject", variance_by = "Sex"), corCompSymm(form = ~ 1 | Subject)),
  fit_gls(
    "nlme/Orthodont", "distance ~ age + Sex", list(correlation = "exchangeable", group = "Subject", variance_by = "age", reml = FALSE),
    corCompSymm(form = ~ 1 | Subject)
  ),
  fit_gls("datasets/ChickWeight", "weight ~ Time + factor(Diet)", list(correlation = "exchangeable", group = "Chick"), corCompSymm(form = ~ 1 | Chick))
)
rq_cases <- list(
  fit_rq("datasets/swiss", "Fertility ~ Education + Catholic", 0.5),
  fit_rq("datasets/swiss", "Fertility ~ Education + Agriculture", 0.3, TRUE),
  fit_rq("carData/Prestige", "prestige ~ education + poly(income, 2)", 0.25),
  fit_rq("carData/Salaries", "log(salary) ~ yrs.since.phd + discipline + rank", 0.9, TRUE),
  fit_rq("datasets/quakes", "mag ~ long + lat", 0.995)
)
write_json(list(gls = gls_cases, rq = rq_cases), "tests/r/remedies.json", auto_unbox = TRUE, digits = NA)
