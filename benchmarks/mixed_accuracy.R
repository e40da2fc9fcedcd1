# Fits the designs of mixed_accuracy.py with lme4, by two optimizers with tight tolerances.
# Usage: Rscript mixed_accuracy.R DIRECTORY. Each NAME.json gets a NAME.lme4.json, unless it has one.
suppressMessages({
  library(lme4)
  library(jsonlite)
})
optimizer_options <- list(
  bobyqa = list(rhoend = 1e-10, maxfun = 20000),
  nloptwrap = list(xtol_abs = 1e-10, xtol_rel = 1e-10, ftol_abs = 1e-12, maxeval = 20000)
)
for (path in Sys.glob(file.path(commandArgs(TRUE)[1], "*[0-9][0-9].json"))) {
  output_path <- sub("json$", "lme4.json", path)
  if (file.exists(output_path)) next
  design <- fromJSON(path)
  data <- as.data.frame(design$columns)
  # lme4 does not converge with a distant origin. Centring x changes no likelihood, except in ||.
  data$uncentred <- data$x
  data$x <- data$x - mean(data$x)
  formula <- as.formula(sub("x ||", "uncentred ||", design$formula, fixed = TRUE))
  log_likelihoods <- vapply(names(optimizer_options), function(optimizer) {
    control <- lmerControl(optimizer, optCtrl = optimizer_options[[optimizer]], calc.derivs = FALSE)
    tryCatch(
      suppressMessages(suppressWarnings(as.numeric(logLik(
        lmer(formula, data, design$reml, control, weights = w)
      )))),
      error = function(error) NA_real_
    )
  }, numeric(1))
  write_json(unname(log_likelihoods), output_path, digits = I(17), na = "null")
}
