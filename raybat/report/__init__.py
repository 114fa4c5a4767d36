"""The HTML report with its plots, the tables in other forms, and the model card."""
