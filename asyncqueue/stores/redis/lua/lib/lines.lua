-- Keys and sequences. Each is a line of jobs, of which only the first may wait in a lane or run.
-- The others are scheduled until further notice. A key's line has two jobs at most; see keys.lua.
--
--   K.lines    line NUL position id, all with score 0, so each line is one range in its order
--   K.blocked  the ids of the failed jobs that hold up their sequences, scored by when they failed
--
-- A line's name is task NUL group NUL name, where a sequence has no task and no group. A job's
-- `place` is kept in its details, as fields that each end in NUL and are empty for none:
--
--   line                        three fields
--   position                    empty once the job has left the line
--   debounce max_wait throttle  a key's options
--   keep        the job's retention if it is superseded or skipped, with FOR_EVER for no end
--   first_meta  once a merge has replaced the job's meta: '=' and the meta that it was added with
--
-- A caller may hold jobs that it has changed and not saved yet. These functions load other jobs
-- afresh, so they are called only once the caller's are saved, or are not in the line yet.

Lines.FOR_EVER = '-'
Lines.FRONT = '000000000000'

function Lines.new_place(task, group, name, debounce, max_wait, throttle)
  return {
    line = task .. '\0' .. group .. '\0' .. name, is_key = task ~= '', position = '',
    debounce = debounce, max_wait = max_wait, throttle = throttle, keep = '', first_meta = '',
  }
end

function Lines.pack(place)
  return place.line .. '\0' .. place.position .. '\0' .. place.debounce .. '\0' .. place.max_wait
    .. '\0' .. place.throttle .. '\0' .. place.keep .. '\0' .. place.first_meta .. '\0'
end

function Lines.unpack(packed)
  local task, group, name, position, debounce, max_wait, throttle, keep, first_meta =
    struct.unpack('sssssssss', packed)
  local place = Lines.new_place(task, group, name, debounce, max_wait, throttle)
  place.position, place.keep, place.first_meta = position, keep, first_meta
  return place
end

-- Returns nil for a job that has neither a key nor a sequence.
function Lines.place_of(job)
  local packed = not job.place and Details.get(job, Flag.PLACE)
  if packed then job.place = Lines.unpack(packed) end
  return job.place
end

function Lines.save_place(job)
  Details.set(job, Flag.PLACE, Lines.pack(job.place))
end

function Lines.entry(job)
  return job.place.line .. '\0' .. job.place.position .. job.id
end

function Lines.id_in(line, entry)
  return string.sub(entry, #line + 2 + Lanes.POSITION_SIZE)
end

-- The first `count` jobs of a line. An entry whose job's record is lost is dropped.
function Lines.front(line, count)
  local jobs = {}
  for i, entry in ipairs(Index.under(K.lines, line, count)) do
    jobs[i] = Records.load(Lines.id_in(line, entry))
    if not (jobs[i] and Flag.has(jobs[i], Flag.PLACE)) then
      redis.call('ZREM', K.lines, entry)
      return Lines.front(line, count)
    end
  end
  return jobs
end

-- Puts a job that has a place at the back of its line, or else at `position`.
function Lines.join(job, position)
  job.place.position = position or Lanes.position(Lanes.reserve(1) + 1)
  Lines.save_place(job)
  redis.call('ZADD', K.lines, '0', Lines.entry(job))
end

-- The flag that says why a job may not start yet; nil if it may.
local function obstacle_of(job)
  local place = Lines.place_of(job)
  local is_held = Revoked.holds(job.id, place and place.line)
  if not place then return is_held and Flag.BEHIND_ID or nil end
  if is_held or Index.under(K.lines, place.line, '1')[1] ~= Lines.entry(job) then
    return place.is_key and Flag.BEHIND_KEY or Flag.BEHIND_SEQUENCE
  end
end

-- Flags a job that is on its way to the backlog, if it has to wait for another.
function Lines.hold_back(job)
  local obstacle = obstacle_of(job)
  if obstacle then Flag.add(job, obstacle) end
end

local function let_go(jobs)
  Scheduled.remove(jobs)
  for _, job in ipairs(jobs) do
    if Records.ready_at(job) < now then job.ready_at = NOW end
  end
  Backlog.add(jobs)
end

-- Lets a job that was held back go on, if nothing is in its way any more. `job` may be nil.
function Lines.release(job)
  if job and Flag.has(job, Flag.BEHIND) and not obstacle_of(job) then let_go({job}) end
end

-- Reads the places of many jobs at once, and returns the jobs that have one.
local function with_places(jobs)
  local placed, fields = {}, {}
  for _, job in ipairs(jobs) do
    if job.flags ~= '' and Flag.has(job, Flag.PLACE) then
      placed[#placed + 1], fields[#fields + 1] = job, Flag.PLACE .. job.id
    end
  end
  for i, packed in ipairs(fields[1] and redis.call('HMGET', K.details, unpack(fields)) or {}) do
    placed[i].place = placed[i].place or packed and Lines.unpack(packed) or nil
  end
  return placed
end

-- Gives each line's first job its turn. This is `Lines.release` in fewer commands.
local function release_fronts(lines)
  local ids, entries, occupied = {}, {}, {}
  for _, line in ipairs(lines) do
    local entry = Index.under(K.lines, line, '1')[1]
    if entry then
      ids[#ids + 1], entries[entry], occupied[#occupied + 1] = Lines.id_in(line, entry), true, line
    end
  end
  local fronts, damaged, free = {}, {}, {}
  for i, record in ipairs(Records.read(ids)) do
    local job = Records.parse(ids[i], record)
    if not (job and Flag.has(job, Flag.PLACE)) then
      damaged[#damaged + 1] = occupied[i]
    elseif Flag.has(job, Flag.BEHIND) then
      fronts[#fronts + 1] = job
    end
  end
  local any_revoked = fronts[1] and redis.call('EXISTS', K.revoked) == 1
  for _, job in ipairs(with_places(fronts)) do
    local is_first = job.place and entries[Lines.entry(job)]
    if is_first and not (any_revoked and Revoked.holds(job.id, job.place.line)) then
      free[#free + 1] = job
    end
  end
  let_go(free)
  for _, line in ipairs(damaged) do Lines.release(Lines.front(line, '1')[1]) end
end

-- The jobs have finished or gone, and the next of each line gets the turn.
function Lines.leave(jobs)
  local entries, details, lines, is_listed = {}, {}, {}, {}
  for _, job in ipairs(with_places(jobs)) do
    local place = job.place
    if place and place.position ~= '' and not job.keeps_turn then
      entries[#entries + 1] = Lines.entry(job)
      place.position, place.keep = '', ''
      Util.append_pair(details, Flag.PLACE .. job.id, Lines.pack(place))
      if not is_listed[place.line] then
        lines[#lines + 1], is_listed[place.line] = place.line, true
      end
    end
  end
  if not lines[1] then return end
  Util.bulk('ZREM', K.lines, entries)
  Util.bulk('HSET', K.details, details)
  release_fronts(lines)
end

-- Notes how long to keep a job if it is superseded or skipped later.
function Lines.postpone_retention(job)
  job.place.keep = job.keep == '' and Lines.FOR_EVER or job.keep
  Lines.save_place(job)
end

-- The job is about to be stored as failed. In a sequence it keeps the turn, and isn't pruned.
function Lines.block(job)
  local place = Lines.place_of(job)
  if not place or place.is_key or place.position == '' then return end
  Lines.postpone_retention(job)
  job.keep, job.keeps_turn = '', true
  redis.call('ZADD', K.blocked, job.since, job.id)
end

function Lines.is_blocking(job)
  local place = job.state == State.FAILED and Lines.place_of(job)
  return place and place.position ~= ''
end

-- Takes failed jobs out of the sequences that they block, and begins their retention.
function Lines.skip(jobs)
  for _, job in ipairs(jobs) do
    local keep = tonumber(job.place.keep)
    if keep then redis.call('ZADD', K.expiry, Util.text(now + keep), job.id) end
    redis.call('ZREM', K.blocked, job.id)
  end
  Lines.leave(jobs)
end
