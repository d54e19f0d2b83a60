"""The protocols through which the verbs see a fitted model, and the code that all models share."""
