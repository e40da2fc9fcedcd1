# Writes multivariate.json: R's mlm and manova, car's tests and sandwich's covariances, on public
# data. Run it from the project's root. The data are R's own and carData's (Fox, Weisberg and Price).
suppressMessages(for (package in c("jsonlite", "car", "sandwich")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))

TESTS <- c(pillai = "Pillai", wilks = "Wilks", hotelling = "Hotelling-Lawley", roy = "Roy")
flatten <- function(x) I(as.numeric(as.matrix(x)))

# The columns df, value, statistic, num_df, den_df and p_value, for car's test of each term.
tabulate_car_tests <- function(model, type, test) {
  tests <- Anova(model, type = type)
  approximate <- get(c(Pillai = "Pillai", Wilks = "Wilks", `Hotelling-Lawley` = "HL", Roy = "Roy")[[test]], asNamespace("stats"))
  t(sapply(which(tests$terms != "(Intercept)"), function(index) {
    roots <- Re(eigen(solve(tests$SSPE, tests$SSP[[index]]))$values)
    row <- approximate(roots, tests$df[index], tests$error.df)
    c(tests$df[index], row, pf(row[2], row[3], row[4], lower.tail = FALSE))
  }))
}

fit_case <- function(name, formula, reduced, is_weighted) {
  parts <- strsplit(name, "/")[[1]]
  data <- getExportedValue(parts[1], parts[2])
  data <- as.data.frame(lapply(data, function(x) if (is.factor(x)) factor(as.character(x)) else x))
  row_numbers <- seq_len(nrow(data))
  row_weights <- if (is_weighted) 1 + row_numbers %% 3
  fit <- function(text, method = "lm") do.call(method, list(as.formula(text), data, weights = row_weights))
  model <- fit(formula)
  sequential <- fit(formula, "manova")
  previous_options <- options(contrasts = c("contr.sum", "contr.poly"))
  sum_coded <- fit(formula)
  options(previous_options)
  values <- list(
    coef = flatten(coef(model)), se = flatten(sapply(summary(model), function(x) coef(x)[, 2])),
    residuals = flatten(head(residuals(model))),
    type1 = lapply(TESTS, function(test) flatten(head(summary(sequential, test = test)$stats, -1))),
    type2 = lapply(TESTS, function(test) flatten(tabulate_car_tests(model, 2, test))),
    type3 = lapply(TESTS, function(test) flatten(tabulate_car_tests(sum_coded, 3, test))),
    clustered = flatten(vcovCL(model, row_numbers %% 9, type = "HC0")),
    two_way = flatten(vcovCL(model, cbind(row_numbers %% 9, row_numbers %/% 5), type = "HC0", fix = TRUE)),
    hac = flatten(NeweyWest(model, lag = 2, prewhite = FALSE))
  )
  # R has no covariance of the residuals for a weighted mlm.
  if (!is_weighted) values <- c(values, list(
    vcov = flatten(vcov(model)), hc0 = flatten(vcovHC(model, "HC0")), hc3 = flatten(vcovHC(model, "HC3")),
    nested = lapply(TESTS, function(test) flatten(anova(fit(reduced), model, test = test)[2, -(1:3)]))
  ))
  c(list(data = name, formula = formula, reduced = reduced, is_weighted = is_weighted), values)
}

cases <- list(
  fit_case("datasets/mtcars", "cbind(mpg, qsec) ~ wt * factor(am)", "cbind(mpg, qsec) ~ 1", FALSE),
  fit_case("datasets/iris", "cbind(Sepal.Length, log(Sepal.Width), Petal.Width) ~ Species + Petal.Length",
           "cbind(Sepal.Length, log(Sepal.Width), Petal.Width) ~ Petal.Length", FALSE),
  fit_case("carData/Duncan", "cbind(prestige, income) ~ type + education", NA, TRUE),
  fit_case("datasets/mtcars", "cbind(mpg, qsec) ~ 0 + wt + drat + offset(gear)", "cbind(mpg, qsec) ~ 0 + wt + offset(gear)", FALSE)
)
writeLines(
  c("[", paste(sapply(cases, toJSON, auto_unbox = TRUE, digits = I(13)), collapse = ",\n"), "]"),
  "tests/r/multivariate.json"
)
