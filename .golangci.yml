version: "2"

linters:
  default: standard
  enable:
    - bodyclose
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
      # The proxy hands responses from one owner to the next, which this linter
      # cannot follow. The attempt loop's property test checks that each is closed.
      - path: ^(retries|internal/(wire|proxy))/
        linters: [bodyclose]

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
