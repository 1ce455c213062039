teamlog schedule add "Read these commits, and report anything that looks broken." \
  --name nightly --cron "0 2 * * *" --tz Europe/Berlin --like reviewer --quiet \
  --gate 'git log --oneline --since=1.day | grep .'
