"""From a model to its equilibria. Each kind of model has an adapter, listed in `passes.ADAPTERS`."""
