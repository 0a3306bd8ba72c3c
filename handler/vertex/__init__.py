"""Deploying to Vertex AI."""
