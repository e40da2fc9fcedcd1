# Writes contrasts.json: contrasts of marginal means by emmeans, on data from R and MASS (Venables
# and Ripley). Run it from the project's root.
suppressMessages(for (package in c("jsonlite", "emmeans", "mvtnorm", "car", "sandwich")) {
  library(package, character.only = TRUE)
})
emm_options(msg.interaction = FALSE)
set.seed(1)
# Sort the levels as they would be after reading a CSV file.
warp <- transform(warpbreaks, tension = factor(as.character(tension)))
values <- list()
extract_columns <- function(contrasts, ...) {
  table <- as.data.frame(summary(contrasts, infer = TRUE, ...))
  estimate <- which(names(table) == "SE") - 1
  c(table[[estimate]], table$SE, table$p.value, table[[estimate + 3]])
}

additive <- lm(Wt ~ Litter + Mother, MASS::genotype)
grid <- emmeans(additive, "Mother")
for (adjust in c("tukey", "sidak", "scheffe", "fdr", "holm", "bonferroni")) {
  values[[adjust]] <- extract_columns(pairs(grid, reverse = TRUE), adjust = adjust)
}
values$cohens_d <- summary(eff_size(grid, sigma(additive), df.residual(additive)))$effect.size
values$poly <- extract_columns(contrast(emmeans(lm(count ~ spray, InsectSprays), "spray"), "poly"))

factorial <- lm(breaks ~ wool * tension, warp)
planned <- list(a = c(-0.5, 1, -0.5), b = c(1, 0, -1), c = c(1, 0, 0))
values$planned <- extract_columns(contrast(emmeans(factorial, ~ tension | wool), planned), adjust = "scheffe")
values$interaction <- extract_columns(contrast(emmeans(factorial, ~ tension * wool), interaction = "pairwise"))
values$levene <- unlist(leveneTest(factorial)[1, 2:3], use.names = FALSE)
counts <- glm(breaks ~ wool * tension, poisson, warp, control = glm.control(epsilon = 1e-14))
values$ratios <- extract_columns(contrast(emmeans(counts, "tension"), "consec", adjust = "none"), type = "response")

# The adjustment "mvt" of emmeans has an error of 1e-3, so integrate with a smaller tolerance.
cars <- lm(mpg ~ factor(carb) + wt + hp, subset(mtcars, carb < 5))
sprays <- lm(count ~ spray, InsectSprays)
families <- list(
  covariates = contrast(emmeans(cars, "carb"), "trt.vs.ctrl"),
  consecutive = contrast(emmeans(sprays, "spray", vcov. = vcovHC(sprays)), "consec")
)
for (name in names(families)) {
  table <- summary(families[[name]], adjust = "none")
  values[[paste0("dunnett_", name)]] <- sapply(abs(table$t.ratio), function(t) {
    limits <- rep(t, nrow(table))
    1 - pmvt(-limits, limits, df = table$df[1], corr = cov2cor(vcov(families[[name]])),
             algorithm = GenzBretz(maxpts = 1e7, abseps = 1e-6))
  })
}
write_json(values, "tests/r/contrasts.json", digits = NA, pretty = TRUE)
