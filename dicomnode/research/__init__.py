"""Loading labelled cases, evaluating and training methods on them, and reporting the results."""
