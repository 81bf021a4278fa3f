"""Model import from and export to other toolkits. No other subpackage depends on their formats."""
