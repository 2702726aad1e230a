version: "2"

linters:
  default: standard
  enable:
    - copyloopvar
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets:
      - std-error-handling
    rules:
      # Stock still accepts health_path, so we do.
      - text: "SA1019: .*Active\\).Path"
        linters: [staticcheck]

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/caddyresilientproxy/caddy-resilient-proxy

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
