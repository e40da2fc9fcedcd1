# Fits each design that glmm_accuracy.py wrote to a directory with tightly converged lme4.
# Usage: Rscript glmm_accuracy.R DIRECTORY. Each NAME.json gets a NAME.lme4.json, unless it has one.
suppressMessages({
  library(jsonlite)
  library(lme4)
})

fit_design <- function(design, mode_tolerance) {
  control <- glmerControl(
    optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10, maxfun = 2e4), tolPwrss = mode_tolerance
  )
  d <- as.data.frame(design$data)
  # lme4 does not converge with year near 2000. Centring it leaves every likelihood unchanged.
  d$year <- d$year - 2000
  formula <- as.formula(design$formula)
  points <- design$quadrature_points
  if (design$family == "negative_binomial") {
    # lme4's negative binomial likelihood with weights differs from that of repeated rows.
    d <- d[rep(seq_len(nrow(d)), d$w), ]
    d$w <- 1
    if (is.null(design$theta)) {
      return(do.call(glmer.nb, list(formula, d, nAGQ = points, control = control,
                                    nb.control = control)))
    }
  }
  family <- switch(design$family, binomial = binomial(design$link), poisson = poisson(),
                   MASS::negative.binomial(design$theta))
  do.call(glmer, list(formula, d, family, weights = d$w, nAGQ = points, control = control))
}

compute_conditional_log_likelihood <- function(model, mean) {
  response <- model@resp
  -family(model)$aic(response$y, response$n, mean, response$weights, 0) / 2
}

# With a non-canonical link, lme4's modes converge linearly and leave an error of about 1e-6 in its
# Laplace approximation. Return that approximation at its estimates, with fully converged modes.
refine_log_likelihood <- function(model) {
  family <- family(model)
  response <- model@resp
  design <- as.matrix(getME(model, "Z") %*% getME(model, "Lambda"))
  fixed_part <- drop(getME(model, "X") %*% fixef(model)) + getME(model, "offset")
  u <- as.numeric(getME(model, "u"))
  for (iteration in 1:500) {
    eta <- fixed_part + drop(design %*% u)
    mean <- family$linkinv(eta)
    ratios <- response$weights * family$mu.eta(eta) / family$variance(mean)
    precision <- diag(length(u)) + crossprod(design, ratios * family$mu.eta(eta) * design)
    step <- drop(solve(precision, crossprod(design, ratios * (response$y - mean)) - u))
    if (max(abs(step)) < 1e-11) {
      penalty <- sum(u^2) + as.numeric(determinant(precision)$modulus)
      return(compute_conditional_log_likelihood(model, mean) - penalty / 2)
    }
    u <- u + step / 2
  }
  as.numeric(logLik(model))
}

evaluate_design <- function(design) {
  # lme4's inner iteration sometimes raises an error at the tightest tolerance.
  model <- tryCatch(fit_design(design, 1e-13), error = function(error) fit_design(design, 1e-10))
  log_likelihood <- as.numeric(logLik(model))
  if (design$quadrature_points == 1) {
    return(list(log_likelihood = log_likelihood, refined = refine_log_likelihood(model)))
  }
  # With quadrature, lme4's log-likelihood is relative to the saturated model.
  saturated <- compute_conditional_log_likelihood(model, pmax(model@resp$y, 1e-300))
  list(log_likelihood = log_likelihood + saturated, refined = log_likelihood + saturated)
}

for (path in list.files(commandArgs(TRUE)[1], "^[0-9]+[.]json$", full.names = TRUE)) {
  output_path <- sub("json$", "lme4.json", path)
  if (file.exists(output_path)) next
  result <- tryCatch(
    suppressMessages(suppressWarnings(evaluate_design(fromJSON(path)))),
    error = function(error) list(error = conditionMessage(error))
  )
  write_json(result, output_path, auto_unbox = TRUE, digits = I(17))
}
