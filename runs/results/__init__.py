"""A run's stored records, and the outcomes and aggregates derived from them."""
