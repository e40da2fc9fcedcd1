# Writes effects.json: average effects from marginaleffects and the AUC from pROC, on R's own data
# and MASS's (Venables and Ripley). Run it from the project's root.
suppressMessages(for (package in c("jsonlite", "marginaleffects", "pROC", "splines")) {
  library(package, character.only = TRUE)
})
invisible(Sys.setlocale("LC_COLLATE", "C"))
options(marginaleffects_safe = FALSE)

# Load "package/dataset", with sorted factor levels and the weights of tests/datasets.py.
load_dataset <- function(name) {
  parts <- strsplit(name, "/")[[1]]
  table <- getExportedValue(parts[1], parts[2])
  d <- as.data.frame(lapply(table, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  cbind(d, w = 1 + seq_len(nrow(d)) %% 3)
}
# The default step is so short that rounding leaves a standard error with about three digits.
jacobian_method <- list("fdcenter", eps = 1e-6)
extract_columns <- function(table) I(c(table$estimate, table$std.error))

# Return the effects of each variable, and the predictions at each level of `factor`. `weights` is
# "none", "fit" (the fit alone) or "average" (the fit and the averages).
record_case <- function(name, formula, family, link, factor, by = NULL, weights = "none") {
  d <- load_dataset(name)
  if (weights == "none") d$w <- 1
  m <- glm(as.formula(formula), get(family)(link), d, w, control = glm.control(1e-14, 200))
  wts <- if (weights == "average") "w" else FALSE
  variables <- all.vars(as.formula(formula)[[3]])
  effects <- lapply(setNames(nm = variables), function(variable) {
    extract_columns(avg_slopes(
      m, d, variable, type = "response", by = if (is.null(by)) TRUE else by, wts = wts,
      numderiv = jacobian_method
    ))
  })
  predictions <- avg_predictions(
    m, d, factor, type = "response", by = c(factor, by), wts = wts, numderiv = jacobian_method
  )
  case <- list(
    data = name, formula = formula, family = family, link = link, factor = factor,
    by = I(as.character(by)), weights = weights, effects = effects,
    predictions = extract_columns(predictions)
  )
  if (family == "binomial" && weights == "none") {
    probabilities <- fitted(m)
    case$measures <- c(
      auc(m$y, probabilities, direction = "<", quiet = TRUE), mean((m$y - probabilities)^2),
      1 - m$deviance / m$null.deviance
    )
  }
  case
}

cases <- list(
  record_case("MASS/birthwt", "low ~ age * smoke + log(lwt) + factor(race)", "binomial", "logit", "race"),
  record_case("MASS/birthwt", "low ~ ns(age, 3) + ht + smoke", "binomial", "probit", "ht", by = "smoke"),
  record_case("MASS/birthwt", "low ~ poly(lwt, 2) * smoke", "binomial", "cloglog", "smoke", weights = "fit"),
  record_case("MASS/birthwt", "low ~ pmax(age - 25, 0) + ui", "binomial", "cauchit", "ui"),
  record_case("MASS/birthwt", "ftv ~ lwt + smoke + ht + offset(log(age))", "poisson", "log", "smoke", "ht", "average"),
  record_case("datasets/warpbreaks", "breaks ~ wool * tension", "poisson", "sqrt", "tension", by = "wool"),
  record_case("datasets/mtcars", "mpg ~ I(hp / wt) + wt * am", "Gamma", "inverse", "am"),
  record_case("datasets/mtcars", "qsec ~ wt + vs", "inverse.gaussian", "1/mu^2", "vs"),
  record_case("datasets/mtcars", "log(mpg) ~ sqrt(hp) * wt + am", "gaussian", "identity", "am", weights = "average")
)
write_json(cases, "tests/r/effects.json", auto_unbox = TRUE, digits = 12, pretty = TRUE)
