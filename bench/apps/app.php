<?php
if ($_SERVER["REQUEST_METHOD"] == "POST") {
    file_put_contents(getenv("POSTS"), $_SERVER["REQUEST_URI"] . "\n", FILE_APPEND);
}
usleep((int) ($_GET["work"] ?? 5000));
echo "ok";
