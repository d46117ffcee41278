"""The data behind the page's explorer, which draws the links of single examples on their inputs."""
