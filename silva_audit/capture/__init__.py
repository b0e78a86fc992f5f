"""From a model to its equilibria. Each kind of model has an adapter in `passes.ADAPTERS`."""
