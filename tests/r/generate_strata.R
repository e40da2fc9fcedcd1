# Writes strata.json: R's multistratum analyses of variance. Run it from the project's root.
# Each case stores its data, which is simulated or is R's npk or MASS's oats (Yates, 1935).
suppressMessages(for (package in c("jsonlite", "car", "emmeans", "lmerTest")) {
  library(package, character.only = TRUE)
})
invisible(Sys.setlocale("LC_COLLATE", "C"))
# emmeans requires orthogonal contrasts for a model with strata.
options(contrasts = c("contr.sum", "contr.sum"))
set.seed(1)

sort_levels <- function(d) {
  as.data.frame(lapply(d, function(x) if (is.factor(x)) factor(as.character(x)) else x))
}
make_labels <- function(prefix, count) sprintf("%s%02d", prefix, seq_len(count))
draw_effects <- function(...) {
  units <- interaction(..., drop = TRUE)
  rnorm(nlevels(units))[units]
}

# Groups of 3, 4 and 6 subjects, two within-subject factors, and errors that are not spherical.
repeated <- expand.grid(a = make_labels("a", 3), b = make_labels("b", 4), s = make_labels("s", 13))
repeated <- within(repeated, {
  g <- factor(rep(make_labels("g", 3), c(3, 4, 6))[s])
  age <- round(40 + 10 * draw_effects(s))
  time <- as.integer(b)
  y <- round(as.integer(g) * as.integer(a) / 2 + time / 3 + 2 * draw_effects(s) +
    as.integer(a) * draw_effects(s, a) + time * draw_effects(s) + time * rnorm(length(s)) / 2, 3)
})
latin <- expand.grid(row = make_labels("r", 5), column = make_labels("c", 5))
latin <- within(latin, {
  treatment <- factor(make_labels("t", 5)[(as.integer(row) + as.integer(column)) %% 5 + 1])
  y <- round(as.integer(treatment) + 3 * draw_effects(row) + 2 * draw_effects(column) + rnorm(25), 3)
})
npk <- within(npk, {
  N <- factor(paste0("n", N))
  P <- factor(paste0("p", P))
  K <- factor(paste0("k", K))
})
datasets <- lapply(list(oats = MASS::oats, npk = npk, repeated = repeated, latin = latin), sort_levels)

record_table <- function(name, formula) {
  strata <- summary(aov(as.formula(formula), datasets[[name]]))
  rows <- do.call(rbind, lapply(names(strata), function(stratum) {
    table <- strata[[stratum]][[1]]
    data.frame(
      label = trimws(rownames(table)), stratum = sub("Error: ", "", stratum), df = table$Df,
      sum_sq = table$`Sum Sq`,
      statistic = if (is.null(table$`F value`)) NA else table$`F value`,
      p_value = if (is.null(table$`Pr(>F)`)) NA else table$`Pr(>F)`
    )
  }))
  c(list(data = name, formula = formula), rows)
}
tables <- list(
  record_table("oats", "Y ~ N * V + Error(B/V)"),
  record_table("oats", "Y ~ N * V + Error(B/(N + V))"),
  record_table("oats", "Y ~ B + V/N + Error(B:V)"),
  record_table("oats", "Y ~ B + N + V + Error(B/V)"),
  record_table("npk", "yield ~ N * P * K + Error(block)"),
  record_table("latin", "y ~ treatment + Error(row + column)"),
  record_table("latin", "y ~ treatment + Error(row * column)"),
  record_table("repeated", "y ~ g * a * b + Error(s/(a * b))"),
  record_table("repeated", "y ~ (age + g) * a + poly(time, 2) + Error(s/a/b)"),
  record_table("repeated", "y ~ g * a + Error(s/a)"),
  record_table("repeated", "y ~ 0 + g + a + Error(s)"),
  record_table("repeated", "y ~ 1 + Error(g:s/b)")
)

# car's univariate tests, from the multivariate model of the 12 cells.
subjects <- datasets$repeated[seq(1, 156, 12), ]
responses <- matrix(datasets$repeated$y, 13, byrow = TRUE)
record_sphericity <- function(between, type) {
  fit <- lm(as.formula(paste("responses ~", between)), subjects)
  tests <- suppressWarnings(summary(
    Anova(fit, idata = datasets$repeated[1:12, c("a", "b")], idesign = ~ a * b, type = type),
    multivariate = FALSE
  ))
  univariate <- unclass(tests$univariate.tests)[-1, ]
  adjusted <- unclass(tests$pval.adjustments)
  adjusted <- adjusted[match(rownames(univariate), rownames(adjusted)), ]
  list(
    formula = sprintf("y ~ (%s) * a * b + Error(s/(a * b))", between), type = type,
    label = rownames(univariate), sum_sq = univariate[, "Sum Sq"], den_df = univariate[, "den Df"],
    p_value = univariate[, "Pr(>F)"], epsilon_gg = adjusted[, "GG eps"],
    p_value_gg = adjusted[, "Pr(>F[GG])"]
  )
}
sphericity <- list(
  record_sphericity("g", 2), record_sphericity("g", 3),
  record_sphericity("g + age", 2), record_sphericity("g + age", 3)
)

record_means <- function(name, formula, factors, by = NULL) {
  d <- datasets[[name]]
  grid <- suppressMessages(emmeans(do.call(aov, list(as.formula(formula), d)), factors, by = by))
  list(
    data = name, formula = formula, factors = factors, by = by,
    means = unlist(as.data.frame(grid)[c("emmean", "SE", "df")], use.names = FALSE),
    pairs = unlist(as.data.frame(pairs(grid))[c("estimate", "SE", "df")], use.names = FALSE)
  )
}
means <- list(
  record_means("oats", "Y ~ N * V + Error(B/V)", "V"),
  record_means("oats", "Y ~ N * V + Error(B/V)", "N"),
  record_means("oats", "Y ~ N * V + Error(B/V)", "V", "N"),
  record_means("oats", "Y ~ N * V + Error(B/(N + V))", "N", "V"),
  record_means("npk", "yield ~ N * P * K + Error(block)", "N", "P")
)

# In a balanced design with positive variance components, REML gives the ANOVA estimates.
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12))
record_mixed_means <- function(name, formula, mixed_formula, factors) {
  fit <- lmer(as.formula(mixed_formula), datasets[[name]], control = control)
  grid <- suppressMessages(emmeans(fit, factors, lmer.df = "satterthwaite"))
  list(
    data = name, formula = formula, factors = factors,
    means = unlist(as.data.frame(grid)[c("emmean", "SE", "df")], use.names = FALSE)
  )
}
mixed_means <- list(
  record_mixed_means(
    "latin", "y ~ treatment + Error(row + column)", "y ~ treatment + (1 | row) + (1 | column)",
    "treatment"
  ),
  record_mixed_means("repeated", "y ~ g * a + Error(s/a)", "y ~ g * a + (1 | s/a)", "g"),
  record_mixed_means("repeated", "y ~ g * a + Error(s/a)", "y ~ g * a + (1 | s/a)", "a")
)

write_json(
  list(
    datasets = lapply(datasets, as.list), tables = tables, sphericity = sphericity, means = means,
    mixed_means = mixed_means
  ),
  "tests/r/strata.json", digits = NA, auto_unbox = TRUE, na = "null", null = "null"
)
