-- Moving jobs to another queue. move/at_once.lua does it in one script. Where the queues are in two
-- slots of a Cluster, verbs/moves.py takes four steps, which anyone may repeat at any time:
--
--   begin    The source gives the move a number, and takes its jobs out of the backlog. They keep
--            their records, and so their ids, but nothing can claim or change them.
--   read     The source copies them.
--   receive  The target adds the copies, and notes the number and the copies that it refused.
--   finish   The source deletes the jobs, or puts the refused ones back where they were.
--
-- A source has one move under way to each target, and its numbers only grow. So the target knows a
-- repeated or late delivery by one number for each source, whatever has become of the jobs since.
--
--   K.moves     id -> number, target, request, index in the request, state, keep_until, expires_at
--   K.arrivals  a source -> its latest move's number, NUL, the refused ids with NUL between them
--   K.damaged   id -> a record of K.moves that could not be read
--
-- The answers to a request are a string with a letter for each id, kept among the recent facts.

Moves.UNDECIDED = '?'
Moves.MOVED = 'm'
Moves.TAKEN = 'x'
Moves.CHANGED = 'c'
Moves.TIED = 't'

-- One script copies a job's whole journal, so a job with more entries than this stays where it is.
local MOST_ENTRIES = 50000
-- A journal's entry takes several commands to copy, so it weighs more than its bytes.
local ENTRY_WEIGHT = 512
local MOVE = '^(%d+)%z(%Z+)%z(%w+)%z(%d+)%z(%a)%z(%d*)%z(%d*)%z$'

local function is_tied(job)
  local place = Lines.place_of(job)
  if place and (place.is_key or place.position ~= '') then return true end
  if Flag.has(job, Flag.CALLBACKS) or Flag.has(job, Flag.SUSPENDED) or Revoked.holds(job.id) then
    return true
  end
  local entries = 0
  for _, topic in ipairs(Journal.topics(Journal.open(job))) do
    entries = entries + topic.total - topic.first
  end
  return entries > MOST_ENTRIES
end

-- Returns a job's copy (see copies.lua), and about how many bytes that takes.
function Moves.copy(job, keep_until, expires_at)
  local id, flags, pass_over = job.id, job.flags, job.pass_over
  job.flags, job.pass_over = '', ''
  local copy = {id = id, record = Records.pack(job)}
  copy.keep_until, copy.expires_at = keep_until, expires_at
  job.flags, job.pass_over = flags, pass_over

  local size = #copy.record
  for part, key in pairs({
    payload = K.payloads, result = K.results, errors = K.errors, progress = K.progress,
  }) do
    copy[part] = redis.call('HGET', key, id) or ''
    size = size + #copy[part]
  end
  copy.owner, copy.place = Details.get(job, Flag.OWNER) or nil, Details.get(job, Flag.PLACE) or nil

  local journal = Journal.open(job)
  if journal.number then copy.journal = {order = journal.order, topics = {}} end
  for i, topic in ipairs(Journal.topics(journal)) do
    local entries = {}
    for position = topic.first, topic.total - 1 do
      entries[#entries + 1] = Journal.entry(topic, position)
      size = size + #entries[#entries] + ENTRY_WEIGHT
    end
    copy.journal.topics[i] = {topic.name, topic.first, topic.last_at, entries}
  end
  return copy, size
end

-- A request's answers so far, as a list of letters.
function Moves.answers(request, count)
  local answers = {}
  local letters = Recent.get(Recent.MOVED .. request) or string.rep(Moves.UNDECIDED, count)
  for i = 1, #letters do answers[i] = string.sub(letters, i, i) end
  return answers
end

function Moves.save_answers(request, answers)
  local letters = table.concat(answers)
  if queue.exists then Recent.answer(Recent.MOVED .. request, letters) end
  return letters
end

-- Goes through the undecided ids until it has a batch's worth of bytes. It answers for the jobs
-- that stay, and returns the others, each with its `index` and its `copy`.
function Moves.choose(ids, answers, only, before)
  local jobs, met, total = {}, {}, 0
  for i, id in ipairs(ids) do
    if total >= Contract.BATCH_BYTES then break end
    if answers[i] == Moves.UNDECIDED then
      local job = not met[id] and Records.load(id)
      if not job or job.state ~= only or only == State.ACTIVE or Flag.has(job, Flag.MOVING)
        or Records.since(job) > (tonumber(before) or math.huge)
      then
        answers[i] = Moves.CHANGED
      elseif is_tied(job) then
        answers[i] = Moves.TIED
      else
        local copy, size = Moves.copy(job, tonumber(redis.call('ZSCORE', K.expiry, id)),
          tonumber(redis.call('ZSCORE', K.expiring, id)))
        job.index, job.copy, jobs[#jobs + 1], total = i, copy, job, total + size
      end
    end
    met[id] = true
  end
  return jobs
end

-- Records that chosen jobs are on their way, and puts them out of the reach of claims and of time.
function Moves.hold(jobs, number, target, request)
  local moves, ids = {}, {}
  for i, job in ipairs(jobs) do
    local keep_until, expires_at = job.copy.keep_until, job.copy.expires_at
    ids[i] = job.id
    Flag.add(job, Flag.MOVING)
    Util.append_pair(moves, job.id, table.concat({
      number, target, request, job.index, job.state, keep_until and Util.text(keep_until) or '',
      expires_at and Util.text(expires_at) or '', '',
    }, '\0'))
  end
  Erase.unlist(jobs)
  Util.bulk('ZREM', K.expiry, ids)
  Util.bulk('ZREM', K.expiring, ids)
  Util.bulk('HSET', K.moves, moves)
  Records.save(jobs)
end

-- Undoes Moves.hold for one job.
function Moves.put_back(job, move)
  Flag.drop(job, Flag.MOVING)
  if move.keep_until then redis.call('ZADD', K.expiry, Util.text(move.keep_until), job.id) end
  if move.expires_at then Expiry.add(job, move.expires_at) end
  Records.save({job})
  if job.state == State.WAITING then Lanes.put_back(job) end
  if job.state == State.SCHEDULED then Scheduled.move(job, Records.ready_at(job)) end
  Notifications.work_added()
end

-- What K.moves has, in the order of each request: a batch at most for each target. A record that
-- can't be read has only its `id` and its `text`.
function Moves.under_way()
  local moves, met, cursor, page = {}, {}, '0', nil
  repeat
    cursor, page = unpack(redis.call('HSCAN', K.moves, cursor, 'COUNT', Contract.BATCH))
    for at = 1, #page, 2 do
      local id, text = page[at], page[at + 1]
      local number, target, request, index, state, keep_until, expires_at = string.match(text, MOVE)
      moves[#moves + 1] = not met[id] and {
        id = id, text = text, number = number, target = target, request = request,
        index = tonumber(index) or 0, state = state,
        keep_until = tonumber(keep_until), expires_at = tonumber(expires_at),
      } or nil
      met[id] = true
    end
  until cursor == '0'
  table.sort(moves, function(first, second) return first.index < second.index end)
  return moves
end
