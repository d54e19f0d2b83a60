"""Cross-validation, leave-one-out validation, model selection and residual checks."""
