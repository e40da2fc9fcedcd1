# Writes bootstrap.json: replicates of a regression on R's cars data, with boot.ci's intervals.
# Run it from the project's root.
suppressMessages(for (package in c("jsonlite", "boot")) library(package, character.only = TRUE))

set.seed(1)
fit_rows <- function(data, rows) coef(lm(dist ~ speed, data[rows, ]))
result <- boot(cars, fit_rows, R = 199)
summarize_coefficient <- function(index) {
  # Centered jackknife values, as in Efron and Tibshirani (1993, section 14.3).
  influence <- empinf(result, index = index, type = "jack")
  influence <- influence - mean(influence)
  intervals <- boot.ci(result, 0.87, c("perc", "bca"), index = index, L = influence)
  list(
    estimate = result$t0[[index]],
    replicates = result$t[, index],
    acceleration = sum(influence^3) / (6 * sum(influence^2)^1.5),
    percentile = intervals$percent[4:5],
    bca = intervals$bca[4:5]
  )
}
cases <- lapply(1:2, summarize_coefficient)
writeLines(toJSON(cases, auto_unbox = TRUE, digits = I(13)), "tests/r/bootstrap.json")
