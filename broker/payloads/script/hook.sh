# Before each payload, its starter asks this shell whether it may start.

readonly glidein_shell=$$
readonly glidein_answer_timeout=60 # Seconds.
glidein_asked_at=0

# shellcheck disable=SC2329  # Part of the hook.
await_answer() {
  local answer
  while ((SECONDS < glidein_answer_timeout)) && is_alive "$glidein_shell"; do
    read -rt 1 answer <&3 && echo "$answer" && return
  done
}

# HTCondor's starter runs this hook before it fetches a job's input, and waits for it.
# A status from 300 up hands the job back to its queue; a lower one would put it on hold.
# shellcheck disable=SC2329  # It becomes a program of its own.
ask_to_start() {
  local request=$glidein_dir/starting/$PPID answer=''
  # Not "1<>", which `declare -f` would turn into "<>".
  exec 4<>"$glidein_dir/wake" 5<>"$glidein_dir/cron_pipe"
  if cat >"$request.ad" && exec <"$request.ad" && echo "$_CONDOR_MACHINE_AD" >"$request.machine" &&
    mkfifo "$request.answer" && exec 3<>"$request.answer" && : >"$request.ready" && echo >&4; then
    answer=$(await_answer)
  fi
  if [[ ! $answer ]]; then # Closes the slot, until the shell publishes again.
    rm -f "$request".*
    printf 'GLIDEIN_ToRetire = %(%s)T\n-\n' -1 >&5
  fi
  if [[ $answer != yes ]]; then
    printf '%s\n' 'HookStatusCode = 300' 'HookStatusMessage = "The glidein no longer takes this job."'
  elif [[ $glidein_next_hook ]]; then
    "$glidein_next_hook"
  fi
}

# install_hook KEYWORD NEXT_HOOK: prints its setting.
install_hook() {
  local glidein_next_hook=$2
  write_program "hook.$1" "$(
    declare -p PATH glidein_dir glidein_shell glidein_answer_timeout glidein_next_hook
    declare -f is_alive await_answer ask_to_start
  )" ask_to_start
  echo "$1_HOOK_PREPARE_JOB_BEFORE_TRANSFER = $glidein_dir/hook.$1"
}

# A starter runs the hooks of one keyword only, so ours goes in front of each that the operator's settings define.
install_hooks() {
  local keyword keywords=''
  [[ ${glidein_settings^^} != *HOOK* ]] || keywords=$(
    "$glidein_release/bin/condor_config_val" -dump HOOK |
      sed -nE 's/^(\w+)_HOOK_(PREPARE_JOB|UPDATE_JOB_INFO|JOB_EXIT)\w* = .+/\U\1/Ip' | sort -u
  )
  if [[ ! $keywords ]]; then
    install_hook GLIDEIN ''
    echo 'STARTER_JOB_HOOK_KEYWORD = GLIDEIN'
    return
  fi
  keyword=$(setting STARTER_JOB_HOOK_KEYWORD || setting STARTER_DEFAULT_JOB_HOOK_KEYWORD || echo GLIDEIN)
  echo "STARTER_DEFAULT_JOB_HOOK_KEYWORD = $keyword"
  [[ " ${keywords//$'\n'/ } " == *" ${keyword^^} "* ]] || keywords+=" $keyword"
  for keyword in $keywords; do
    install_hook "$keyword" "$(setting "${keyword}_HOOK_PREPARE_JOB_BEFORE_TRANSFER")"
  done
} >>"$CONDOR_CONFIG"

has_request() {
  local requests=(starting/*.ready)
  [[ -e ${requests[0]} ]]
}

answer_starters() {
  local request starter machine_ad answer
  for request in starting/*.ready; do
    [[ -e $request ]] || continue
    request=${request%.ready} starter=${request#*/} answer=no
    read -r machine_ad <"$request.machine"
    look_for_order_after 500
    watch_payloads
    check_for_black_hole
    update_policy
    if policy_allows "$request.ad"; then
      check_wrapper_once "$request.ad" "$machine_ad"
      # Its job may have been removed meanwhile, or its hook may have given up.
      [[ -e $request.ready ]] && is_alive "$starter" && answer=yes && admit "$starter" "$request.ad" "$machine_ad"
    fi
    echo $answer 1<>"$request.answer"
    rm -f "$request".*
    glidein_asked_at=$glidein_age
  done
}
