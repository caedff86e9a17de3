services:
  web_app:
    environment:
      - DEBUG=false
    labels:
      temporary: !reset null
    cap_drop: !override [NET_RAW]
  db:
    expose: [5433]
