# Writes lmm.json: tightly converged lme4, lmerTest and pbkrtest on public data.
# Run it from the project's root. The data are lme4's, nlme's (Pinheiro and Bates) and MASS's.
suppressMessages(for (package in c("jsonlite", "lmerTest")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))
control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-12), check.conv.singular = "ignore")

fit_case <- function(name, formula, reml = TRUE, is_weighted = FALSE) {
  parts <- strsplit(name, "/")[[1]]
  data <- getExportedValue(parts[1], parts[2])
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  data$row_weights <- if (is_weighted) 1 + seq_len(nrow(data)) %% 3 else 1
  # Without every seventh row the design is unbalanced, so the df methods differ.
  data <- data[seq_len(nrow(data)) %% 7 != 0, ]
  model <- lmer(as.formula(formula), data, reml, control, weights = row_weights)
  # The joint hypothesis has the partial sums of the coefficients, so its rows are correlated.
  size <- length(fixef(model))
  hypothesis <- 1 * lower.tri(diag(size), diag = TRUE)
  effects <- as.data.frame(ranef(model))
  values <- list(
    log_likelihood = logLik(model), coef = fixef(model), sigma = sigma(model),
    se = coef(summary(model))[, 2], df = coef(summary(model))[, 3],
    joint_df = contestMD(model, hypothesis)$DenDF,
    sorted_modes = sort(effects$condval), sorted_sds = sort(effects$condsd)
  )
  # pbkrtest ignores prior weights.
  if (reml && !is_weighted) {
    table <- coef(summary(model, ddf = "Kenward-Roger"))
    test <- pbkrtest::KRmodcomp(model, hypothesis)$stats
    values <- c(values, list(
      kr_se = table[, 2], kr_df = table[, 3], kr_joint = c(test$ddf, test$F.scaling)
    ))
  }
  c(
    list(data = name, formula = formula, reml = reml, is_weighted = is_weighted),
    lapply(values, function(x) I(as.numeric(x)))
  )
}

cases <- list(
  fit_case("lme4/sleepstudy", "Reaction ~ Days + (Days | Subject)"),
  fit_case("lme4/sleepstudy", "Reaction ~ Days + (Days | Subject)", reml = FALSE),
  fit_case("lme4/sleepstudy", "Reaction ~ Days + (Days || Subject)", is_weighted = TRUE),
  fit_case("lme4/sleepstudy", "Reaction ~ 0 + Days + offset(Days^2) + (1 | Subject)"),
  fit_case("lme4/Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
  fit_case("lme4/Pastes", "strength ~ cask + (1 | batch) + (1 | sample)"),
  fit_case("lme4/Dyestuff2", "Yield ~ 1 + (1 | Batch)"),
  # With an uncentred slope, lme4's variances have only four digits.
  fit_case("nlme/Orthodont", "distance ~ age * Sex + (I(age - 11) | Subject)"),
  fit_case("nlme/Machines", "score ~ Machine + (0 + Machine | Worker)"),
  fit_case("MASS/oats", "Y ~ N + V + (1 | B/V)"),
  fit_case("MASS/oats", "Y ~ N + (1 | B/V) + (1 | V)", reml = FALSE, is_weighted = TRUE)
)
writeLines(
  c("[", paste(sapply(cases, toJSON, auto_unbox = TRUE, digits = I(11)), collapse = ",\n"), "]"),
  "tests/r/lmm.json"
)
