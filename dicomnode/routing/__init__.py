"""From a newly received mark to its delivered answer: rules, missing series and delivery."""
