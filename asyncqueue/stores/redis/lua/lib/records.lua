-- A job's record is one value in K.jobs, of fields that each end in NUL. decoding.py reads it too.
--
--   state+marks attempts position ready_at started_at finished_at token+pass_over note lane | body
--
-- An empty ready_at stands for the time of enqueue. Only an active job has a `token`, and only a
-- waiting one a `pass_over` (see requeue.lua), so the two share a field. The body is enqueued_at,
-- task, meta and payload.

function Records.new(id, lane, body)
  return {
    id = id, state = State.WAITING, marks = '', attempts = '0', position = '', ready_at = '',
    started_at = '', finished_at = '', token = '', pass_over = '', note = '', lane = lane,
    body = body,
  }
end

-- Stands in for a job whose record is lost. It has no task, so the worker that claims it fails it.
-- Its marks see to it that any key, followers and journal of the lost job are dealt with.
function Records.placeholder(id, lane)
  local job = Records.new(id, lane or Lanes.DEFAULT, NOW .. '\0\0\0')
  job.position = '000000000000'
  if not queue.shared then job.marks = Mark.KEYED .. Mark.FOLLOWED .. Mark.JOURNAL end
  return job
end

-- Returns nil for a record that is missing or garbled.
function Records.parse(id, record)
  local ok, state, attempts, position, ready_at, started_at, finished_at, owner, note, lane, body_at
    = pcall(struct.unpack, 'sssssssss', record)
  if not ok or state == '' or lane == '' or not tonumber(attempts)
    or (#position ~= Lanes.POSITION_SIZE and #position ~= Lanes.FRACTIONAL_POSITION_SIZE)
  then
    return nil
  end
  local marks = ''
  if #state > 1 then state, marks = string.sub(state, 1, 1), string.sub(state, 2) end
  return {
    id = id, state = state, marks = marks, attempts = attempts, position = position,
    ready_at = ready_at, started_at = started_at, finished_at = finished_at,
    token = state == State.ACTIVE and owner or '',
    pass_over = state == State.WAITING and owner or '',
    note = note, lane = lane, body = string.sub(record, body_at),
  }
end

function Records.read(ids)
  return ids[1] and redis.call('HMGET', K.jobs, unpack(ids)) or {}
end

function Records.load(id)
  return Records.parse(id, redis.call('HGET', K.jobs, id))
end

-- The jobs behind an index's entries. An entry that its job has outlived is dropped.
-- An id may have been enqueued again after its record was lost, which only its position shows.
function Records.load_indexed(ids, state, positions, lane)
  local jobs, records = {}, Records.read(ids)
  for i = 1, #ids do
    local job = Records.parse(ids[i], records[i])
    if not job then
      jobs[#jobs + 1] = Records.placeholder(ids[i], lane)
    elseif job.state == state and job.position == positions[i] then
      jobs[#jobs + 1] = job
    end
  end
  return jobs
end

-- Returns what it wrote: id, record, id, record...
function Records.save(jobs)
  local fields = {}
  for i = 1, #jobs do
    local job = jobs[i]
    fields[2 * i - 1] = job.id
    fields[2 * i] = job.state .. job.marks .. '\0' .. job.attempts .. '\0' .. job.position .. '\0'
      .. job.ready_at .. '\0' .. job.started_at .. '\0' .. job.finished_at .. '\0'
      .. job.token .. job.pass_over .. '\0' .. job.note .. '\0' .. job.lane .. '\0' .. job.body
  end
  Util.bulk('HSET', K.jobs, fields)
  return fields
end

-- Returns enqueued_at, task and meta. They are nil if the body is damaged.
function Records.describe(job)
  return string.match(job.body, '^(%Z*)%z(%Z*)%z(%Z*)')
end

function Records.ready_at(job)
  return tonumber(job.ready_at) or tonumber(string.match(job.body, '^%d*')) or now
end
