# The pool's token. The broker renews the batch's copy, or leaves a sealed one in the collector for a batch
# that has a key. HTCondor reads its own copy for each new session.

glidein_token_text='' glidein_token_read_at=0
glidein_batch='' glidein_sealed_sum='' glidein_refused_sum=''     # Set only with a key.
glidein_token_end=$glidein_never glidein_token_due=$glidein_never # When it expires, and must have been renewed.
glidein_token_retires=$glidein_never                              # Set only while a renewal is overdue.

token_end_text() { TZ=UTC0 printf '%(%FT%TZ)T' "$glidein_token_end"; }

# latest CLAIM FILE. Of several tokens the latest counts, since any of them may be the pool's.
latest() {
  local claims time latest=0
  while IFS=. read -r _ claims _; do
    time=$(tr _- /+ <<<"$claims==" | base64 -d 2>/dev/null | sed -n 's/.*"'"$1"'" *: *\([0-9]*\).*/\1/p')
    is_count "$time" || time=$glidein_never
    ((time > latest)) && latest=$time
  done <"$2"
  echo "$latest"
}

# From standard input to trial/pool. It fails if there is no token.
extract_token() { (umask 077 && grep -av '^ *#' | grep -aoE 'eyJ[A-Za-z0-9._=-]+' >trial/pool); }

install_token() {
  local notice=60
  mv -f trial/pool tokens/pool || return
  glidein_token_end=$(latest exp tokens/pool) glidein_token_retires=$glidein_never
  # To retire, it must still be able to tell its collector.
  lower notice $((glidein_token_end > glidein_time ? (glidein_token_end - glidein_time) / 10 : 0))
  glidein_token_due=$((glidein_token_end - notice))
}

# It fails if token.sent holds no token, and then the last one stays.
take_sent_token() {
  local text=''
  read -rd '' text <token.sent
  [[ $text && $text == "$glidein_token_text" ]] && return
  extract_token <token.sent && install_token && glidein_token_text=$text
}

# take_sealed_token RUNNER, from the collector's answer. The broker's orders/sealing.py has the other half.
take_sealed_token() {
  local sealed sum text
  # shellcheck disable=SC2013  # Each is one word, and the loop overwrites the file.
  for sealed in $(grep -aoE '^[0-9a-f]{64}:[A-Za-z0-9+/=]+' output); do
    sum=${sealed%:*} text=${sealed#*:}
    [[ $sum != "$glidein_sealed_sum" && $(printf %s "$text" | cat - key | sha256sum) == "$sum "* ]] || continue
    if ! openssl enc -d -aes-256-ctr -pbkdf2 -iter 1 -md sha256 -a -A -pass file:key <<<"$text" | extract_token; then
      say "it cannot decrypt its renewed token: the node needs openssl 1.1.1 or newer"
    elif (($(latest iat trial/pool) < $(latest iat tokens/pool))); then
      say "it keeps its token, since the renewed one was issued earlier"
    elif pool_accepts_trial "$1"; then
      install_token
    else
      [[ $sum == "$glidein_refused_sum" ]] || say "it keeps its token until its pool accepts the renewed one"
      glidein_refused_sum=$sum
      continue
    fi
    glidein_sealed_sum=$sum
  done
}

# With a token that its pool refuses, it could not ask for a better one.
pool_accepts_trial() {
  "$1" 10 env _CONDOR_SEC_TOKEN_DIRECTORY="$PWD/trial" _CONDOR_SEC_TOKEN_SYSTEM_DIRECTORY="$PWD/trial" \
    "$glidein_release/bin/condor_status" -master -constraint false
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
  take_sent_token || leave token "$glidein_token holds no IDTOKEN in plain text"
  leave_if_token_expired
}

take_key() {
  local key=$glidein_files/glidein-renewal.key
  [[ -r $key ]] && with_timeout 2m cp -f "$key" key && glidein_batch=$(awk 'NR == 1 { print $2 }' key)
}

# Without a valid token it takes no orders, and is lost to its pool once the collector restarts. So it retires.
follow_token() {
  ((glidein_age - glidein_token_read_at >= 1000 * glidein_interval ||
    (glidein_time >= glidein_token_due && glidein_token_retires == glidein_never))) || return 0
  glidein_token_read_at=$glidein_age
  # A shared file system can hang.
  run_and_watch 10 cp -f "$glidein_files/$glidein_token" token.sent && take_sent_token
  [[ $glidein_batch ]] && ((glidein_time >= glidein_token_due && glidein_time < glidein_token_end)) &&
    look_for_order run_and_watch
  glidein_token_retires=$((glidein_time < glidein_token_due ? glidein_never : glidein_token_due))
}
