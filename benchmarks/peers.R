# Times R expressions for sessions.py, which sends one JSON request a line and reads one reply.
library(jsonlite)
fixest::setFixest_nthreads(parallel::detectCores())
fixest::setFixest_notes(FALSE)
data.table::setDTthreads(parallel::detectCores())

# Read the data frame that RSession wrote as consecutive columns of doubles.
read_table <- function(request) {
  connection <- file(request$file, "rb")
  on.exit(close(connection))
  list2DF(lapply(request$columns, function(column) {
    values <- readBin(connection, "double", request$rows)
    if (is.null(column$levels)) return(values)
    labels <- unlist(column$levels)
    if (column$text) labels[values + 1] else factor(labels[values + 1], labels)
  }))
}

# Return the numeric value of `code`, evaluated by a new Rscript process with `d` set to `path`.
run_in_new_process <- function(code, path) {
  script <- sprintf("d <- '%s'; r <- { %s }; cat('\\n', format(r, digits = 15))", path, code)
  writeLines(script, "script.R")
  output <- system2(file.path(R.home("bin"), "Rscript"), "script.R", stdout = TRUE)
  stopifnot(is.null(attr(output, "status")))
  scan(text = tail(output, 1), quiet = TRUE)
}

# Return the median time and the values of `code`, by the same loop as timer.py.
time_expression <- function(code, budget) {
  run <- eval(parse(text = paste("function() {", code, "}")), globalenv())
  times <- c()
  while (sum(times) < budget || (length(times) < 3 && sum(times) < 5 * budget)) {
    start <- Sys.time()
    result <- suppressWarnings(run())
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  if (is.data.frame(result)) result <- sapply(result, function(x) as.numeric(as.character(x)))
  list(seconds = median(times), values = I(as.numeric(result)))
}

# Warm up: a new session's first runs would exhaust the time budget of a small job.
for (round in 1:2) time_expression("coef(summary(lm(mpg ~ wt, mtcars)))", 0.5)

# Load each package that `code` calls as package::function, so that no time includes the loading.
load_packages <- function(code) {
  packages <- regmatches(code, gregexpr("[[:alnum:].]+(?=::)", code, perl = TRUE))[[1]]
  suppressMessages(lapply(packages, loadNamespace))
}

requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  request <- fromJSON(line, simplifyVector = FALSE)
  reply <- list()
  if (is.null(request$code)) {
    d <- if (is.null(request$columns)) request$file else read_table(request)
  } else {
    load_packages(request$code)
    invisible(gc())
    reply <- time_expression(request$code, request$budget)
  }
  cat(toJSON(reply, auto_unbox = TRUE, digits = NA), "\n")
}
