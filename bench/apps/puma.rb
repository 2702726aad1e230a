bind "tcp://#{ENV["ADDRESS"]}"
workers ENV["WORKERS"].to_i
threads 4, 4
persistent_timeout 2
environment "production"

requests = 0
app do |env|
  File.write(ENV["POSTS"], env["PATH_INFO"] + "\n", mode: "a") if env["REQUEST_METHOD"] == "POST"
  # Puma has no limit of its own, so this does what puma_worker_killer would.
  Process.kill("TERM", Process.pid) if (requests += 1) == ENV["MAX_REQUESTS"].to_i
  sleep 0.005
  [200, { "Content-Length" => "2" }, ["ok"]]
end
