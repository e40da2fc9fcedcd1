# Writes outcomes.json: emmeans' and marginaleffects' results for multinomial and ordinal models of
# the World Values Survey in carData (Fox, Weisberg and Price). Run it from the project's root.
suppressMessages(for (package in c("jsonlite", "nnet", "ordinal", "emmeans", "marginaleffects")) library(package, character.only = TRUE))
invisible(Sys.setlocale("LC_COLLATE", "C"))

data <- carData::WVS[seq(1, 5381, 5), ]
data$poverty <- as.integer(data$poverty) |> factor()
data$country <- factor(as.character(data$country))
formula <- poverty ~ country + log(age) * gender

# The estimates and then their standard errors, with the outcome varying slowest.
flatten <- function(table, estimate, se, outcome = NULL) {
  table <- as.data.frame(table)
  if (!is.null(outcome)) table <- table[order(table[[outcome]]), ]
  I(c(table[[estimate]], table[[se]]))
}

summarize_model <- function(grid_model, row_model) {
  means <- emmeans(grid_model, ~ country | poverty, mode = "prob")
  list(
    means = flatten(means, "prob", "SE"),
    pairwise = flatten(pairs(means), "estimate", "SE"),
    slopes = flatten(avg_slopes(row_model, variables = "age"), "estimate", "std.error", "group"),
    differences = flatten(avg_slopes(row_model, variables = "country"), "estimate", "std.error", "group"),
    averages = flatten(avg_predictions(row_model, variables = "gender"), "estimate", "std.error", "group"),
    predictions = flatten(predictions(row_model, newdata = data[1:2, ]), "estimate", "std.error", "group")
  )
}

multinomial <- multinom(formula, data, reltol = 1e-15, maxit = 5000, trace = FALSE, Hess = TRUE)
cumulative <- clm(formula, data = data)
values <- list(
  multinom = summarize_model(multinomial, multinomial),
  polr = c(summarize_model(cumulative, cumulative), list(
    latent_means = flatten(emmeans(cumulative, ~country), "emmean", "SE"),
    latent_slopes = flatten(emtrends(cumulative, ~gender, var = "age", delta.var = 1e-5), "age.trend", "SE")
  ))
)
writeLines(toJSON(values, digits = I(10), pretty = TRUE), "tests/r/outcomes.json")
