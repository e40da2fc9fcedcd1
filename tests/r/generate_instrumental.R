# Writes instrumental.json: AER's ivreg with sandwich's covariances, and fixest's feols.
# Run it from the project's root. The data are AER's (Kleiber and Zeileis).
suppressMessages(for (package in c("jsonlite", "AER", "fixest")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))

load_data <- function(name) {
  data <- get(data(list = name, package = "AER"))
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  data$w <- 1 + seq_len(nrow(data)) %% 3
  data
}
as_vectors <- function(values) lapply(values, function(x) I(as.numeric(x)))

covariances <- list(
  classical = NULL,
  HC0 = function(m) vcovHC(m, type = "HC0"),
  HC1 = function(m) vcovHC(m, type = "HC1"),
  HC2 = function(m) vcovHC(m, type = "HC2"),
  HC3 = function(m) vcovHC(m, type = "HC3"),
  HAC = function(m) NeweyWest(m, lag = 2, prewhite = FALSE)
)

fit_ivreg <- function(name, formula, aer_formula, is_weighted, kind) {
  data <- load_data(name)
  model <- if (is_weighted) ivreg(as.formula(aer_formula), data = data, weights = w)
    else ivreg(as.formula(aer_formula), data = data)
  result <- summary(model, vcov. = covariances[[kind]], diagnostics = TRUE)
  tests <- result$diagnostics
  c(
    list(data = name, formula = formula, is_weighted = is_weighted, vcov = kind),
    as_vectors(list(
      coef = coef(model), se = coef(result)[, 2], statistic = tests[, "statistic"],
      df = tests[, "df1"], p_value = tests[, "p-value"],
      fit = c(result$sigma, result$r.squared, result$adj.r.squared, result$waldtest[1])
    ))
  )
}

fit_feols <- function(formula, is_weighted, cluster) {
  data <- load_data("Fatalities")
  # Two of these states have one row, which is a singleton.
  data <- data[-c(2:7, 9:14, 30), ]
  model <- feols(
    as.formula(formula), data, weights = if (is_weighted) data$w else 1 + 0 * data$w, cluster = cluster,
    fixef.tol = 1e-11, notes = FALSE
  )
  list(
    formula = formula, is_weighted = is_weighted, cluster = I(cluster),
    names = I(sub("^fit_", "", names(coef(model)))), coef = I(unname(coef(model))),
    se = I(as.numeric(se(model))),
    first_stage_f = I(as.numeric(lapply(fitstat(model, "ivwald1"), `[[`, "stat")))
  )
}

ivreg_cases <- list()
for (kind in names(covariances)) ivreg_cases <- c(ivreg_cases, list(
  fit_ivreg(
    "CigarettesSW", "log(packs) ~ log(income) | log(price) ~ tax + taxs",
    "log(packs) ~ log(income) + log(price) | log(income) + tax + taxs", FALSE, kind
  ),
  fit_ivreg(
    "PSID1976", "hours ~ city + age | education + city:education ~ (meducation + feducation) * city",
    "hours ~ city + age + education + city:education | age + city * (meducation + feducation)",
    FALSE, kind
  )
))
for (kind in c("classical", "HC1")) ivreg_cases <- c(ivreg_cases, list(fit_ivreg(
  "PSID1976", "hours ~ age | college + hwage ~ hcollege + city + factor(meducation)",
  "hours ~ age + college + hwage | age + hcollege + city + factor(meducation)", TRUE, kind
)))

feols_cases <- list(
  fit_feols("fatal ~ unemp | state + year | beertax ~ spirits + dry", FALSE, "state"),
  fit_feols("fatal ~ unemp | state | beertax + income ~ spirits + dry + gsp", TRUE, "year"),
  fit_feols("fatal ~ 1 | state + year | income ~ unemp", FALSE, c("state", "year"))
)
writeLines(
  toJSON(list(ivreg = ivreg_cases, feols = feols_cases), auto_unbox = TRUE, digits = NA, na = "null"),
  "tests/r/instrumental.json"
)
