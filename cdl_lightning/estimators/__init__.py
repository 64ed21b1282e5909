"""scikit-learn estimators over the recipes."""
