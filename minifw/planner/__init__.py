"""From a net and its input types to a plan: the steps that compute it."""
