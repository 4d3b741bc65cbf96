# The pool's token. The broker renews the batch's copy, and HTCondor reads its own for each new session.

glidein_token_text='' glidein_token_read_at=0
glidein_token_end=$glidein_never glidein_token_due=$glidein_never # When it expires, and must have been renewed.
glidein_token_retires=$glidein_never                              # Set only while a renewal is overdue.

token_end_text() { TZ=UTC0 printf '%(%FT%TZ)T' "$glidein_token_end"; }

# Of several tokens the latest counts, since any of them may be the pool's.
latest_expiry() {
  local claims end latest=0
  while IFS=. read -r _ claims _; do
    end=$(tr _- /+ <<<"$claims==" | base64 -d 2>/dev/null | sed -n 's/.*"exp" *: *\([0-9]*\).*/\1/p')
    is_count "$end" || end=$glidein_never
    ((end > latest)) && latest=$end
  done <tokens/pool
  echo "$latest"
}

# It fails if token.sent holds no token, and then the last one stays.
install_token() {
  local text='' notice=60
  read -rd '' text <token.sent
  [[ $text && $text == "$glidein_token_text" ]] && return
  (umask 077 && grep -av '^ *#' token.sent | grep -aoE 'eyJ[A-Za-z0-9._=-]+' >token.new) &&
    mv -f token.new tokens/pool || return
  glidein_token_text=$text glidein_token_end=$(latest_expiry)
  # To retire, it must still be able to tell its collector.
  lower notice $((glidein_token_end > glidein_time ? (glidein_token_end - glidein_time) / 10 : 0))
  glidein_token_due=$((glidein_token_end - notice))
}

# The broker reads the time in this message, and does not blame the site if it has passed.
leave_if_token_expired() {
  ((glidein_time < glidein_token_end)) ||
    leave token_expired "its token expired at $(token_end_text), before it could join the pool"
}

take_token() {
  [[ -r $glidein_files/$glidein_token ]] || leave token "the token file $glidein_token did not arrive"
  with_timeout 2m cp -f "$glidein_files/$glidein_token" token.sent ||
    leave token "the token file $glidein_token cannot be read: $(last_output)"
  read_clocks
  install_token || leave token "$glidein_token holds no IDTOKEN in plain text"
  leave_if_token_expired
}

# Without a valid token it takes no orders, and is lost to its pool once the collector restarts. So it retires.
follow_token() {
  ((glidein_age - glidein_token_read_at >= 1000 * glidein_interval ||
    (glidein_time >= glidein_token_due && glidein_token_retires == glidein_never))) || return 0
  glidein_token_read_at=$glidein_age
  # A shared file system can hang.
  run_and_watch 10 cp -f "$glidein_files/$glidein_token" token.sent && install_token
  glidein_token_retires=$((glidein_time < glidein_token_due ? glidein_never : glidein_token_due))
}
