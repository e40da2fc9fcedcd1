# Writes absorbed.json: a simulated panel, and fixest's clustered standard errors for it.
# Run from the repository's root: Rscript tests/r/generate_absorbed.R
library(fixest)
library(jsonlite)

set.seed(1)
row_count <- 150
panel <- data.frame(
  worker = sample(60, row_count, TRUE),
  firm = sample(25, row_count, TRUE),
  year = sample(6, row_count, TRUE),
  x = round(rnorm(row_count), 3),
  z = round(rnorm(row_count), 3),
  w = round(runif(row_count, 0.5, 2), 3)
)
panel$state <- panel$firm %% 7
panel$y <- round(panel$x - panel$z + sin(panel$worker) + cos(panel$firm) + rnorm(row_count), 3)

fit_case <- function(effects, cluster, weighted) {
  model <- feols(
    as.formula(paste("y ~ x + z |", effects)), panel,
    weights = if (weighted) ~w, cluster = as.formula(paste("~", cluster)),
    fixef.rm = "singleton", fixef.tol = 1e-11, notes = FALSE
  )
  list(
    effects = effects, cluster = cluster, weighted = weighted,
    se = unname(c(se(model))), p_value = unname(c(pvalue(model)))
  )
}

grid <- expand.grid(
  effects = c("worker", "firm + year", "worker + firm", "worker + firm + year", "firm + state^year"),
  cluster = c("worker", "firm", "state", "year", "firm + year", "worker + state"),
  stringsAsFactors = FALSE
)
cases <- Map(fit_case, grid$effects, grid$cluster, seq_len(nrow(grid)) %% 2 == 0)
write_json(
  list(panel = as.list(panel), cases = unname(cases)), "tests/r/absorbed.json",
  auto_unbox = TRUE, digits = 12
)
