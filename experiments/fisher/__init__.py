"""What a Fisher costs, and how well it describes the KL divergence."""
