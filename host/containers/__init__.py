"""Runs tasks as OCI containers: skopeo and umoci for images, runc and conmon to run them."""
