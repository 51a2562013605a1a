"""The web server: launching Gradio, routes, middleware and the HTTP API."""
