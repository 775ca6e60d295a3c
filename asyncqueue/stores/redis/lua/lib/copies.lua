-- Jobs that come whole from another queue or store. A copy is a table, in which a part that the job
-- lacks is nil or empty:
--
--   id, record                          the record has no flags and no lock
--   payload, result, errors, progress   as their keys hold them
--   owner, successor, callbacks, place  as its details hold them
--   keep_until, expires_at, suspension
--   is_first   it is its key's running job, or the failed job that blocks its sequence
--   was_held   it was scheduled only because it waited for another job
--   journal    {order, topics = {{name, first, last_at, {entry}}}}

local function is_same(job, other)
  local enqueued_at, task, meta = Records.describe(job)
  local other_enqueued_at, other_task, other_meta = Records.describe(other)
  return enqueued_at == other_enqueued_at and task == other_task and meta == other_meta
end

-- Gives a job its place in its line, unless another job has that place, and says whether.
local function join_line(job, copy)
  local place = Lines.unpack(copy.place)
  job.place, place.position = place, ''
  Features.add('lines')
  if State.is_final(job.state) and (place.is_key or not copy.is_first) then
    Lines.save_place(job)
  elseif not place.is_key then
    if copy.is_first and Lines.front(place.line, '1')[1] then return false end
    Lines.join(job)
  else
    local pending, running = Keys.holders(place.line)
    if copy.is_first and running or not copy.is_first and pending then return false end
    if pending and pending.state == State.ACTIVE then return false end
    job.started_at = copy.is_first and (job.started_at == '' and NOW or job.started_at) or ''
    Lines.join(job, copy.is_first and Lines.FRONT)
    if pending then
      Backlog.remove({pending})
      Lines.hold_back(pending)
      Scheduled.add({pending})
    end
  end
  return true
end

local function write_journal(job, copied)
  local journal = Journal.open(job)
  journal.order = copied.order
  for _, each in ipairs(copied.topics) do
    local name, first, last_at, entries = unpack(each)
    local topic = Journal.topic(journal, name)
    Journal.trim(journal, topic, first)
    for _, entry in ipairs(entries) do
      Journal.push(journal, topic, string.match(entry, '%z(%Z*)'), entry)
    end
    topic.last_at = last_at
  end
  Journal.close(journal)
end

local function put_finished(job, copy)
  local finished_at = Records.finished_at(job)
  job.since, job.keep = finished_at, ''
  if copy.is_first then
    job.keep = copy.keep_until and Util.text(math.max(copy.keep_until - finished_at, 0)) or ''
    Lines.block(job)
  elseif copy.keep_until then
    redis.call('ZADD', K.expiry, Util.text(copy.keep_until), job.id)
  end
  job.since, job.finished_at = NOW, finished_at
  Records.save({job})
  redis.call('ZADD', Finished.index(job.state), finished_at, job.id)
end

local function put_unfinished(job, copy)
  if copy.expires_at then
    Features.add('expiry')
    Expiry.add(job, copy.expires_at)
  end
  if copy.suspension then Suspension.begin(job, copy.suspension, Records.ready_at(job)) end
  job.since = NOW
  Lines.hold_back(job)
  if Flag.has(job, Flag.BEHIND) or (job.state == State.SCHEDULED and not copy.was_held) then
    Scheduled.add({job})
  elseif copy.was_held then
    Backlog.add({job})
  else
    Lanes.push({job})
  end
end

-- Adds a copy unless its id or its place is taken, and says whether it did.
function Copies.add(copy)
  if redis.call('HGET', K.jobs, copy.id) then return false end
  local job = Records.parse(copy.id, copy.record)
  if copy.place and not join_line(job, copy) then return false end
  for key, value in pairs({
    [K.payloads] = copy.payload, [K.results] = copy.result, [K.errors] = copy.errors,
    [K.progress] = copy.progress,
  }) do
    if value ~= '' then redis.call('HSET', key, job.id, value) end
  end
  for flag, value in pairs({
    [Flag.OWNER] = copy.owner, [Flag.SUCCESSOR] = copy.successor, [Flag.CALLBACKS] = copy.callbacks,
  }) do
    if value ~= '' then Details.set(job, flag, value) end
  end
  if copy.journal then write_journal(job, copy.journal) end
  if State.is_final(job.state) then put_finished(job, copy) else put_unfinished(job, copy) end
  return true
end

-- Adds the copy in six items of a list (see encoding.py), and says whether the job is here now.
function Copies.restore(list, at)
  local copy = cjson.decode(list[at + 5])
  copy.record, copy.payload, copy.result, copy.errors, copy.progress = unpack(list, at, at + 4)
  if Copies.add(copy) then return true end
  local existing = Records.load(copy.id)
  return existing ~= nil and is_same(Records.parse(copy.id, copy.record), existing)
end
