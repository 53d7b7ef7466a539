"""XGBoost and the deep belief network, each beside its search space."""
