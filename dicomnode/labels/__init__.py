"""Case labels: confirmed diagnoses and findings, their import and their de-identification."""
