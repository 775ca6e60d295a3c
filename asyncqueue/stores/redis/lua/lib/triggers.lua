-- What becomes of a new job that has a key: it is absorbed, or is the key's next pending job.
-- Such a job carries its `key`; see keys.lua.

-- When a pending job is due after a trigger. `due` is when it would be otherwise.
function Triggers.due_after(key, due, first_trigger_at)
  if key.debounce ~= '' then
    local latest = key.max_wait ~= '' and (first_trigger_at or now) + key.max_wait or math.huge
    due = math.max(due, math.min(now + key.debounce, latest))
  end
  local started_at = key.throttle ~= '' and Memos.get(Memos.STARTED .. key.name)
  return started_at and math.max(due, started_at + key.throttle) or due
end

-- Gives a pending job a new job's key options, body and large payload. The caller saves it.
function Triggers.overwrite(pending, key, body, payload)
  local enqueued_at, _, meta = Records.describe(pending)
  local old_key = Keys.of(pending)
  key.first_meta = old_key and old_key.first_meta or ''
  if key.first_meta == '' then key.first_meta = '=' .. (meta or '') end
  Keys.save(pending, key)

  pending.body = (enqueued_at or NOW) .. string.sub(body, #NOW + 1)
  if payload ~= '' then
    redis.call('HSET', K.payloads, pending.id, payload)
  else
    redis.call('HDEL', K.payloads, pending.id)
  end
end

-- Has the pending job stand for the new one, and moves its time.
local function replace(pending, job)
  local due = Records.ready_at(job.key.debounce ~= '' and job or pending)
  due = Triggers.due_after(job.key, due, Records.describe(pending))
  Triggers.overwrite(pending, job.key, job.body, job.payload)
  if USES.expiry then
    Expiry.forget({pending})
    if job.expires_at then Expiry.add(pending, job.expires_at) end
  end

  if pending.state == State.SCHEDULED and (due > now or Mark.has(pending, Mark.BEHIND)) then
    Scheduled.move(pending, due)
  elseif pending.state == State.WAITING and due <= now then
    Records.save({pending})
    Signals.changed({pending})
  else
    Backlog.remove({pending})
    pending.ready_at = Util.text(math.max(due, now))
    Backlog.add({pending})
  end
end

-- Returns the id of the job that absorbs this one. Otherwise it notes the key's running job.
function Triggers.absorb(job)
  local absorber = Memos.get(Memos.ABSORBED .. job.id)
  if absorber then return absorber end

  local pending_id, running_id = Keys.holders(job.key)
  local pending = Keys.load_holder(pending_id)
  if USES.expiry and pending and Expiry.has_passed(pending) then
    Backlog.remove({pending})
    Expiry.cancel({pending})
    pending = nil
  end
  if pending then
    if job.key.debounce ~= '' or job.key.throttle ~= '' then replace(pending, job) end
    Memos.set(Memos.ABSORBED .. job.id, pending.id, Contract.REPEAT_TIME)
    return pending.id
  end

  local running = Keys.load_holder(running_id)
  if running and not Keys.supersede(running) then
    job.running_id = running_id
    Mark.add(job, Mark.BEHIND)
  end
  return nil
end

-- The set of those jobs that no other job can absorb or hold up, found with two commands in all.
function Triggers.unopposed(jobs)
  local keyed, names, memos, unopposed, met = {}, {}, {}, {}, {}
  for _, job in ipairs(jobs) do
    if job.key then
      local i = #keyed + 1
      keyed[i], names[i], memos[i] = job, job.key.name, Memos.ABSORBED .. job.id
    end
  end
  if not keyed[2] then return unopposed end
  local holders = redis.call('HMGET', K.keys, unpack(names))
  local absorbed = redis.call('HMGET', K.memos, unpack(memos))
  for i, job in ipairs(keyed) do
    unopposed[job] = not (holders[i] or absorbed[i] or met[job.key.name] or met[job.id])
    met[job.key.name], met[job.id] = true, true
  end
  return unopposed
end

-- Makes each of the jobs that has a key its key's pending job. The caller saves them.
function Triggers.admit(jobs)
  local keys, holders = {}, {}
  for _, job in ipairs(jobs) do
    if job.key then
      job.marks = job.marks .. Mark.KEYED
      local due = Triggers.due_after(job.key, tonumber(job.ready_at) or now, now)
      if due > now then job.ready_at = Util.text(due) end
      Util.append_pair(keys, job.id, Keys.pack(job.key))
      Util.append_pair(holders, job.key.name, job.id .. '\0' .. (job.running_id or '') .. '\0')
    end
  end
  Util.bulk('HSET', K.job_keys, keys)
  Util.bulk('HSET', K.keys, holders)
end
