-- What becomes of a new job that has a key: it is merged into the key's pending job, or is the next
-- pending job itself.

-- When a pending job is due, given a new job's `place`. `due` is when it would be otherwise.
function Merge.due_time(place, due, first_enqueued_at)
  if place.debounce ~= '' then
    local latest = place.max_wait ~= '' and (first_enqueued_at or now) + place.max_wait or math.huge
    due = math.max(due, math.min(now + place.debounce, latest))
  end
  local started_at = place.throttle ~= '' and Recent.get(Recent.STARTED .. place.line)
  return started_at and math.max(due, started_at + place.throttle) or due
end

-- When a pending job is due once a job that is due at `due` has been merged into it.
function Merge.merged_due_time(pending, place, due)
  if place.debounce == '' then due = math.min(due, Records.ready_at(pending)) end
  return Merge.due_time(place, due, Records.describe(pending))
end

-- Gives a pending job a new job's key options, body and large payload. The caller saves it.
function Merge.overwrite(pending, place, body, payload)
  local enqueued_at, _, meta = Records.describe(pending)
  local old = Lines.place_of(pending) or place
  place.position = old.position
  place.first_meta = old.first_meta ~= '' and old.first_meta or '=' .. (meta or '')
  pending.place = place
  Lines.save_place(pending)
  pending.body = (enqueued_at or NOW) .. string.sub(body, #NOW + 1)
  Records.set_large_payload(pending, payload)
end

local function merge(pending, job)
  local due = Merge.merged_due_time(pending, job.place, Records.ready_at(job))
  Merge.overwrite(pending, job.place, job.body, job.payload)
  if USES.expiry then Expiry.extend(pending, job.expires_at) end

  local is_more_urgent = string.byte(job.lane) < string.byte(pending.lane)
  local state = (due > now or Flag.has(pending, Flag.BEHIND)) and State.SCHEDULED or State.WAITING
  if is_more_urgent or state ~= pending.state then
    Backlog.remove({pending})
    if is_more_urgent then pending.lane = job.lane end
    pending.ready_at = Util.text(due)
    Lines.hold_back(pending)
    Backlog.add({pending})
  elseif state == State.SCHEDULED then
    Scheduled.move(pending, due)
  else
    Records.save({pending})
    Notifications.changed({pending})
  end
end

-- Returns the id of the job that this one is merged into. If there is none, it returns nil, and
-- then the key's running job if that is waiting out a retry which the new job supersedes.
function Merge.into_pending(job)
  local pending, running = Keys.holders(job.place.line)
  if USES.expiry and pending and Expiry.has_passed(pending) then
    Backlog.remove({pending})
    Expiry.cancel({pending})
    pending = nil
  end
  if pending then
    merge(pending, job)
    Recent.set(Recent.MERGED .. job.id, pending.id, Contract.REPEAT_TIME)
    return pending.id
  end
  local place = running and running.state ~= State.ACTIVE and Lines.place_of(running)
  return nil, place and place.keep ~= '' and running
end
