# Writes absorbed_glm.json: a simulated panel, with fixest's estimates and clustered errors for it.
# Run from the repository's root: Rscript tests/r/generate_absorbed_glm.R
library(fixest)
library(jsonlite)

set.seed(2)
row_count <- 300
panel <- data.frame(
  worker = sample(70, row_count, TRUE),
  year = sample(6, row_count, TRUE),
  x = round(rnorm(row_count), 3),
  z = round(rnorm(row_count), 3),
  w = sample(3, row_count, TRUE)
)
panel$state <- panel$worker %% 9
signal <- with(panel, x / 2 - z / 3 + sin(worker) + cos(year) / 2)
panel$count <- rpois(row_count, exp(signal))
panel$event <- rbinom(row_count, 1, plogis(signal))

fit_case <- function(response, family, link, effects, cluster, weighted) {
  model <- feglm(
    as.formula(paste(response, "~ x + z |", effects)), panel, get(family)(link = link),
    weights = if (weighted) ~w, cluster = as.formula(paste("~", cluster)),
    fixef.rm = "perfect_fit", fixef.tol = 1e-11, glm.tol = 3e-13, glm.iter = 200, notes = FALSE
  )
  list(
    response = response, family = family, link = link, effects = effects, cluster = cluster,
    weighted = weighted, coef = unname(coef(model)), se = unname(c(se(model)))
  )
}

models <- data.frame(
  response = c("count", "event", "event"),
  family = c("poisson", "binomial", "binomial"),
  link = c("log", "logit", "probit")
)
grid <- merge(models, expand.grid(
  effects = c("worker", "worker + year"), cluster = c("worker", "state", "year", "worker + year"),
  stringsAsFactors = FALSE
))
# Removing the singletons of state^year^w leaves some workers with no positive count.
# Their effects diverge, so fixest warns of its iteration limit, but the slopes converge.
grid <- rbind(grid, merge(models[1, ], data.frame(
  effects = "worker + state^year^w", cluster = c("worker", "year")
)))
cases <- with(grid, Map(fit_case, response, family, link, effects, cluster, cluster == "state"))
write_json(
  list(panel = as.list(panel), cases = unname(cases)), "tests/r/absorbed_glm.json",
  auto_unbox = TRUE, digits = 12
)
