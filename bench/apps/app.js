// A cluster that replaces a worker as pm2 does: the old one leaves once the new one listens.
const cluster = require("node:cluster"), fs = require("node:fs"), http = require("node:http");
const { ADDRESS, WORKERS, MAX_REQUESTS, POSTS } = process.env;

if (cluster.isPrimary) {
  const workers = () => Object.values(cluster.workers);
  const replace = (old) => cluster.fork().once("listening", () => old.disconnect());
  for (let i = 0; i < WORKERS; i++) cluster.fork();
  cluster.on("message", replace);
  process.on("SIGHUP", () => workers().forEach(replace));
  process.on("SIGTERM", () => cluster.disconnect());
} else {
  let requests = 0;
  const [host, port] = ADDRESS.split(":");
  http.createServer({ keepAliveTimeout: 2000 }, (req, res) => {
    if (req.method === "POST") fs.appendFileSync(POSTS, req.url + "\n");
    if (++requests === Number(MAX_REQUESTS)) process.send("replace me");
    req.resume().on("end", () => setTimeout(() => res.end("ok"), 5));
  }).listen(port, host);
}
