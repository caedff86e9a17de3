services:
  search:
    image: registry.example.com/search:${SEARCH_TAG}-${TAG}
    network_mode: host
    expose: [7700]
