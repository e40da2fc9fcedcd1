# Writes the simulated data files in tests/files, which tests/test_statistical_formats.py reads.
# Run it from the project's root, in a UTF-8 locale.
suppressMessages(for (package in c("haven", "bit64", "data.table", "tibble", "hms")) {
  library(package, character.only = TRUE)
})
setwd("tests/files")

types <- data.frame(
  sequence = 1:4,
  double = c(1.5, NA, NaN, -Inf),
  integer = c(7L, NA, -1L, 0L),
  logical = c(TRUE, NA, FALSE, TRUE),
  text = c("NA", NA, "", "Zo\u00eb"),
  latin1 = iconv(c("\u00e9", "a", "b", "c"), "UTF-8", "latin1"),
  factor = factor(c("low", NA, "high", "NA"), c("low", "unused", "high", "NA")),
  ordered = ordered(c("b", "a", "b", NA), c("b", "a")),
  na_level = addNA(factor(c("a", NA, "a", "a"))),
  empty_factor = factor(rep(NA, 4)),
  date = as.Date(c("2024-02-29", NA, "1959-12-31", "1970-01-01")),
  datetime = as.POSIXct("2024-07-01 12:00:00", "Europe/Paris") + c(0, NA, 0.25, 60),
  difftime = as.difftime(c(1.5, NA, -2, 36), units = "hours"),
  integer64 = as.integer64(c("9007199254740993", NA, "-1", "0")),
  row.names = c("w", "x", "y", "z")
)
# ALTREP classes: deferred strings, and a wrapper from sort().
types$integer_text <- as.character(c(100000L, NA, -3L, 0L))
types$double_text <- as.character(c(0.1 + 0.2, NA, 1e5, NaN))
types$sorted <- sort(c(3, 1, 4, 2))
types$scaled <- scale(c(2, 4, 6, 8), scale = FALSE)
types$named <- I(c(a = 1, b = 2, c = 3, d = 4))
types$list <- list(1, "a", NULL, 1:3)
types$matrix <- matrix(1:8, 4)
types$nested <- data.frame(a = 1:4, b = 1:4, c = 1:4, d = 1:4)
types$complex <- 1:4 * 1i
for (method in c("gzip", "bzip2", "xz", "zstd")) {
  saveRDS(types, sprintf("types_%s.rds", method), compress = method)
}
saveRDS(types, "types_uncompressed.rds", compress = FALSE)
saveRDS(types, "types_version2.rds", version = 2)
saveRDS(
  data.table(x = 1:2, date = as.IDate(c("2024-02-29", NA)), time = as.ITime(c("01:00:00", NA))),
  "data_table.rds"
)
saveRDS(list(x = 1:2), "list.rds")
unmarked <- rawToChar(as.raw(c(0x63, 0x61, 0x66, 0xe9)))
saveRDS(data.frame(text = unmarked), "cp1252.rds", version = 2)

survey <- tibble(
  dose = labelled(c(10, 2, NA, 1), c(none = 1, low = 2, high = 10), label = "Dose group"),
  age = labelled(c(31, 8, 9, 45), c(unknown = 8, refused = 9, unobserved = 99)),
  repeated = labelled(c(1, 2, 3, 1), c(other = 1, main = 2, other = 3)),
  text = c("Zo\u00eb", "", "NA", "b"),
  date = as.Date(c("2024-02-29", NA, "1959-12-31", "1970-01-01")),
  datetime = as.POSIXct("2024-07-01 12:00:00", "UTC") + c(0, NA, 0.25, 60)
)
spss <- add_column(
  survey,
  answer = labelled_spss(c(2, 9, 1, -5), c(yes = 1, no = 2, refused = 9), 9, c(-Inf, -1)),
  region = labelled_spss(c("s", "x", "n", "n"), c(north = "n", south = "s"), "x"),
  time = hms(c(60, NA, 90000, 0))
)
write_sav(spss, "survey.sav")
write_sav(spss, "survey.zsav", compress = "zsav")
saveRDS(read_sav("survey.sav", user_na = TRUE), "survey.rds")
add_tagged_answer <- function(tags) {
  labels <- c(yes = 1, no = 2, refused = tagged_na(tags[1]))
  add_column(survey, answer = labelled(c(2, tagged_na(tags[1]), 1, tagged_na(tags[2])), labels))
}
write_dta(add_tagged_answer(c("a", "z")), "survey.dta")

sas <- add_column(add_tagged_answer(c("A", "Z")), time = spss$time)
write_xpt(sas, "survey.xpt")
# tests/files/generate_sas_catalog.py writes this format's labels.
attr(sas$dose, "format.sas") <- "DOSE"
suppressWarnings(write_sas(sas, "survey.sas7bdat"))
