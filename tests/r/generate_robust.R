# Writes robust.json: MASS's rlm at convergence, and car's Wald tests, on public data.
# Run it from the project's root. The data are R's own, MASS's (Venables and Ripley) and carData's
# (Fox, Weisberg and Price).
suppressMessages(for (package in c("jsonlite", "MASS", "car")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))

fit_case <- function(name, formula, is_weighted, psi) {
  parts <- strsplit(name, "/")[[1]]
  data <- getExportedValue(parts[1], parts[2])
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  data$row_weights <- if (is_weighted) 1 + seq_len(nrow(data)) %% 3 else 1
  model <- rlm(
    as.formula(formula), data, weights = row_weights, psi = get(paste0("psi.", psi)),
    acc = 1e-12, maxit = 5000
  )
  stopifnot(model$converged)
  tests <- head(Anova(model, type = 2), -1)
  values <- list(
    coef = coef(model), se = coef(summary(model))[, 2], sigma = model$s, robustness_weights = model$w,
    anova_statistic = tests$F, anova_p_value = tests$`Pr(>F)`
  )
  c(
    list(data = name, formula = formula, is_weighted = is_weighted, psi = psi),
    lapply(values, function(x) I(as.numeric(x)))
  )
}

cases <- list()
for (psi in c("huber", "bisquare")) cases <- c(cases, list(
  fit_case("datasets/stackloss", "stack.loss ~ Air.Flow + Water.Temp + Acid.Conc.", FALSE, psi),
  fit_case("MASS/hills", "time ~ 0 + dist + climb", TRUE, psi),
  fit_case("carData/Duncan", "prestige ~ income + type + offset(education / 2)", FALSE, psi),
  fit_case("carData/Prestige", "prestige ~ type * education + log(income)", TRUE, psi)
))
writeLines(
  c("[", paste(sapply(cases, toJSON, auto_unbox = TRUE, digits = I(13)), collapse = ",\n"), "]"),
  "tests/r/robust.json"
)
