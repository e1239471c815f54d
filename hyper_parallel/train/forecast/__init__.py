"""`hyper-parallel plan` forecasts a job's memory, traffic and time with the planners that training uses."""
